// A program that fails loses the arrays that were donated to it. So a training program goes on
// after a bad entry, whose error waits here for `cuembed.synchronize()`.
#pragma once

#include <cstdint>
#include <cstdio>
#include <exception>
#include <mutex>
#include <stdexcept>
#include <type_traits>
#include <utility>
#include <vector>

#include "cuembed/detail/base/devices.hpp"
#include "cuembed/detail/base/lookups.hpp"

namespace cuembed::python::xla {

/// The first error of all devices that has not been collected.
class DeferredError {
 public:
  /// Runs `action`, and prints and keeps the error of a bad entry that it throws.
  template <class Action>
  static void catch_from(const Action& action) {
    try {
      action();
    } catch (const std::logic_error& error) {
      std::fprintf(stderr, "cuembed: %s. The program goes on; cuembed.synchronize() raises this.\n",
                   error.what());
      const std::lock_guard<std::mutex> lock(shared().mutex_);
      if (!shared().first_) shared().first_ = std::current_exception();
    }
  }

  static void throw_if_any() {
    std::unique_lock<std::mutex> lock(shared().mutex_);
    const std::exception_ptr error = std::exchange(shared().first_, nullptr);
    lock.unlock();
    if (error) std::rethrow_exception(error);
  }

 private:
  /// Never destroyed: XLA's threads may outlive it.
  static DeferredError& shared() {
    static auto* only = new DeferredError;
    return *only;
  }

  std::mutex mutex_;
  std::exception_ptr first_;
};

/// A copy of some bags with their bad entries made absent. The GPU treats them so by itself.
class SanitizedBags {
 public:
  SanitizedBags(const Bags& given, std::int64_t num_rows) : bags_(given) {
    const detail::Lookups lookups =
        detail::make_lookups(detail::Operation::forward, given, Mode::sum, num_rows);
    for (std::int32_t i = 0; i < lookups.nnz; ++i) {
      indices_.push_back(lookups.is_present(lookups.indices[i]) ? lookups.indices[i] : -1);
    }
    if (given.layout() == Bags::Layout::fixed) {
      bags_ = FixedBags(indices_.data(), lookups.batch, lookups.hotness);
    } else {
      for (std::int64_t i = 0; i <= lookups.batch; ++i) {
        offsets_.push_back(detail::larger(i > 0 ? offsets_.back() : 0, lookups.offset(i)));
      }
      bags_ = CsrBags(indices_.data(), lookups.nnz, offsets_.data(), lookups.batch);
      bags_.partial = true;
    }
    bags_.weights = given.weights;
    bags_.padding_idx = -1;
  }

  const Bags& get() const { return bags_; }

 private:
  std::vector<std::int64_t> indices_;
  std::vector<std::int32_t> offsets_;
  Bags bags_;
};

/// Calls `run(bags, are_sanitized)`. If the CPU refuses the bags and the program `defers` its
/// errors, it calls it again without the bad entries.
template <class Device, class Run>
void run_or_defer(bool defers, const Bags& bags, std::int64_t num_rows, const Run& run) {
  if (!defers || !std::is_same_v<Device, Cpu>) return run(bags, false);
  try {
    run(bags, false);
  } catch (const std::logic_error&) {
    // An error that was not about the entries comes again here, and fails the program.
    run(SanitizedBags(bags, num_rows).get(), true);
    DeferredError::catch_from([] { throw; });
  }
}

}  // namespace cuembed::python::xla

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
#include "cuembed/detail/tables/lookups.hpp"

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
  SanitizedBags(const detail::Tables& tables, const Bags& given) : bags_(given) {
    const detail::TableLookups batch =
        detail::make_lookups(detail::Operation::forward, tables, given);
    const detail::Lookups& all = batch.all;
    const bool is_fixed = given.layout() == Bags::Layout::fixed;
    for (std::int64_t i = 0; !is_fixed && i <= all.batch; ++i) {
      offsets_.push_back(detail::larger(i > 0 ? offsets_.back() : 0, all.offset(i)));
    }
    const auto start_of = [&](std::int64_t feature) {
      return is_fixed ? feature * batch.batch * all.hotness : offsets_[feature * batch.batch];
    };
    indices_.resize(all.nnz, -1);
    for (int feature = 0; feature < tables.feature_count(); ++feature) {
      const detail::TableInfo& table = tables.tables[tables.features[feature].table];
      for (std::int64_t i = start_of(feature); i < start_of(feature + 1); ++i) {
        const std::int64_t index = all.indices[i];
        const bool is_padding =
            all.is_padding(index) || (table.has_padding && index == table.padding);
        if (!is_padding && index >= 0 && index < table.matrix.rows) indices_[i] = index;
      }
    }
    if (is_fixed) {
      bags_ = FixedBags(indices_.data(), all.batch, all.hotness);
    } else {
      bags_ = CsrBags(indices_.data(), all.nnz, offsets_.data(), all.batch);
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

/// Calls `run(tables, bags, are_sanitized)`. If the CPU refuses the bags and the program `defers`
/// its errors, it calls it again without the bad entries.
template <class Device, class Run>
void run_or_defer(bool defers, const detail::Tables& tables, const Bags& bags, const Run& run) {
  if (!defers || !std::is_same_v<Device, Cpu>) return run(tables, bags, false);
  try {
    run(tables, bags, false);
  } catch (const std::logic_error&) {
    // The sanitized bags' padding stands for that of each table too.
    detail::Tables unpadded = tables;
    unpadded.has_padding = false;
    // An error that was not about the entries comes again here, and fails the program.
    run(unpadded, SanitizedBags(tables, bags).get(), true);
    DeferredError::catch_from([] { throw; });
  }
}

}  // namespace cuembed::python::xla

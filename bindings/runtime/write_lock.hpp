// Makes threads that change the same memory in place take turns, so that no change is lost.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <vector>

#include "cuembed/detail/base/checks.hpp"
#include "cuembed/detail/cpu/runtime/process.hpp"

namespace cuembed::python {

/// From the first byte of some matrices to their last.
struct AddressRange {
  std::intptr_t first = INTPTR_MAX;
  std::intptr_t end = INTPTR_MIN;

  AddressRange& include(InMatrix matrix) {
    if (matrix.rows == 0) return *this;
    const detail::Region bytes = detail::region("", matrix);
    first = std::min(first, bytes.first);
    end = std::max(end, bytes.end());
    return *this;
  }

  bool overlaps(AddressRange other) const { return first < other.end && other.first < end; }
};

/// Waits until no other thread holds an overlapping range. Take it without the GIL, and after any
/// other lock. On a GPU it keeps the launches of two calls from being interleaved.
class WriteLock {
 public:
  explicit WriteLock(AddressRange range)
      : range_(range), all_(detail::cpu::process_singleton<Held>()) {
    const auto is_in_the_way = [&](const WriteLock* other) {
      return other->range_.overlaps(range);
    };
    std::unique_lock<std::mutex> lock(all_.mutex);
    all_.released.wait(
        lock, [&] { return std::none_of(all_.locks.begin(), all_.locks.end(), is_in_the_way); });
    all_.locks.push_back(this);
  }

  ~WriteLock() {
    {
      const std::lock_guard<std::mutex> lock(all_.mutex);
      all_.locks.erase(std::find(all_.locks.begin(), all_.locks.end(), this));
    }
    all_.released.notify_all();
  }

  WriteLock(const WriteLock&) = delete;
  WriteLock& operator=(const WriteLock&) = delete;

 private:
  struct Held {
    std::mutex mutex;
    std::condition_variable released;
    std::vector<const WriteLock*> locks;
  };

  AddressRange range_;
  Held& all_;
};

}  // namespace cuembed::python

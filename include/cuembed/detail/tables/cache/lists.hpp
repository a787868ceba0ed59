// Work on a list whose length may be known only on the device.
//
// `run_list(context, size, mapping, job)` calls `job(i, group, counts)` for each item, on each
// thread of the item's group. On the CPU a group is always one thread.
#pragma once

#include <cstdint>

#include "cuembed/detail/tables/cache/cache.hpp"

namespace cuembed::detail {

struct ListSize {
  std::int64_t most;
  /// The length, on the device. If this is null, the length is `most`.
  const std::uint32_t* count = nullptr;

  CUEMBED_HD std::int64_t get() const { return count != nullptr ? *count : most; }
};

template <class Item>
struct List {
  Item* items = nullptr;
  std::uint32_t* count = nullptr;
  std::int64_t capacity = 0;

  ListSize size() const { return {capacity, count}; }
  CUEMBED_HD void append(const Item& item) const { items[atomic_increment(*count)] = item; }
};

/// How a list's items are spread over the GPU's threads.
enum class Mapping : std::uint8_t {
  thread_per_item,
  warp_per_item,
  /// A warp for each item, on only a few multiprocessors. That keeps the bus busy and leaves the
  /// rest of the GPU to other work.
  few_warps,
};

struct ThreadGroup {
  int member = 0;
  int size = 1;
};

/// One thread's counts, which spare it an atomic for each item. They are added to a cache's totals
/// when the thread turns to another cache, or ends.
class CacheCounts {
 public:
  template <Counted kind>
  CUEMBED_HD void add(const CacheView& cache) {
    if (cache.counters != owner_) flush();
    owner_ = cache.counters;
    ++local_[static_cast<int>(kind)];
  }

  CUEMBED_HD void flush() {
    CUEMBED_UNROLL
    for (int kind = 0; kind < counted_kinds; ++kind) {
      if (local_[kind] != 0) add_to_total(owner_->totals[kind], local_[kind]);
      local_[kind] = 0;
    }
  }

 private:
  CacheCounters* owner_ = nullptr;
  std::uint32_t local_[counted_kinds] = {};
};

}  // namespace cuembed::detail

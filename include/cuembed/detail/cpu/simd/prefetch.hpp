// Software prefetching of rows.
//
// A random row of a large table misses the TLB as well as the caches. Page walks overlap only when
// they start close together. So where it pays, the TLB is warmed first: one line of each row is
// prefetched, in bursts, far ahead. The other lines are then prefetched at the pace of the
// arithmetic.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cuembed/detail/cpu/tuning.hpp"

namespace cuembed::detail::cpu {

/// Whether these rows take at most `bytes`, a cache's size.
inline bool fits(std::int64_t rows, std::int64_t row_bytes, std::int64_t bytes) {
  return rows <= bytes && rows * row_bytes <= bytes;
}

/// How many rows of this size to ask for ahead of their use.
inline int prefetch_distance(std::int64_t row_bytes,
                             const tuning::Lookahead& lookahead = tuning::memory().rows) {
  return static_cast<int>(std::clamp<std::int64_t>(
      lookahead.prefetch_bytes / row_bytes, tuning::min_prefetch_rows, lookahead.prefetch_rows));
}

/// Adds `bytes` to any address, even null, on which pointer arithmetic is undefined.
inline const void* offset_address(const void* row, std::int64_t bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(row) + bytes);
}

/// Prefetches the cache line at `offset` bytes from `row`, which may be any address.
inline void prefetch_line([[maybe_unused]] const void* row,
                          [[maybe_unused]] std::int64_t offset = 0) {
#if defined(__GNUC__)
  __builtin_prefetch(offset_address(row, offset));
  // GCC takes a function that only prefetches for one without effect, and drops calls to it.
  __asm__ volatile("");
#endif
}

/// Prefetches all the lines of the `bytes` bytes at `offset` from `row`.
inline void prefetch(const void* row, std::int64_t offset, std::int64_t bytes) {
  for (std::int64_t at = 0; at < bytes; at += tuning::cache_line) prefetch_line(row, offset + at);
  prefetch_line(row, offset + bytes - 1);
}

/// Calls `use(i, locate(i), later)` for each i of a range. What `locate` returns has a `row`, and
/// `later` is the one to prefetch meanwhile, or null.
template <class Locate, class Use>
void for_each_row(std::int64_t begin, std::int64_t end, std::int64_t row_bytes,
                  const Locate& locate, const Use& use) {
  const int ahead = prefetch_distance(row_bytes);
  const int lead = std::max(ahead, tuning::memory().rows.tlb_lead);
  const bool warms_tlb = tuning::memory().rows.tlb_lead > 0;
  decltype(locate(begin)) ring[tuning::buffered_entries];
  const auto ring_index = [](std::int64_t i) {
    return static_cast<std::size_t>(i) % tuning::buffered_entries;
  };
  std::int64_t located = begin;
  for (std::int64_t i = begin; i < end;) {
    const std::int64_t stop = std::min(i + tuning::burst, end);
    for (const std::int64_t last = std::min(stop + lead, end); located < last; ++located) {
      ring[ring_index(located)] = locate(located);
      if (warms_tlb) prefetch_line(ring[ring_index(located)].row);
    }
    for (; i < stop; ++i) {
      use(i, ring[ring_index(i)], i + ahead < end ? ring[ring_index(i + ahead)].row : nullptr);
    }
  }
}

}  // namespace cuembed::detail::cpu

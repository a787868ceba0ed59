// Asks for rows before they are needed.
//
// A random row of a large table misses the TLB as well as the caches. Page walks overlap only when
// they start close together, so rows are first `touch`ed in bursts, far ahead; then their lines are
// prefetched at the pace of the arithmetic.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cuembed/cpu/tuning.hpp"

namespace cuembed::detail::cpu {

/// How many rows of this size to ask for ahead of their use.
inline int prefetch_distance(std::int64_t row_bytes) {
  return static_cast<int>(
      std::clamp<std::int64_t>(tuning::prefetch_bytes / row_bytes, 1, tuning::max_prefetch_rows));
}

/// Asks for the cache line at `offset` bytes from `row`, which may be any address.
inline void touch([[maybe_unused]] const void* row, [[maybe_unused]] std::int64_t offset = 0) {
#if defined(__GNUC__)
  // NOLINTNEXTLINE(performance-no-int-to-ptr): pointer arithmetic on an absent row is undefined
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(row) + offset));
  // GCC takes a function that only prefetches for one without effect, and drops calls to it.
  __asm__ volatile("");
#endif
}

/// Asks for all the lines of `bytes` bytes from there.
inline void prefetch(const void* row, std::int64_t offset, std::int64_t bytes) {
  for (std::int64_t at = 0; at < bytes; at += tuning::cache_line) touch(row, offset + at);
  touch(row, offset + bytes - 1);
}

/// Calls `use(i, locate(i))` for each i of a range. What `locate` returns has a `row` to prefetch.
template <class Locate, class Use>
void for_each_row(std::int64_t begin, std::int64_t end, std::int64_t row_bytes,
                  const Locate& locate, const Use& use) {
  const int ahead = prefetch_distance(row_bytes);
  const std::int64_t lead_bytes = std::min(row_bytes, tuning::row_lead_bytes);
  decltype(locate(begin)) ring[tuning::window];
  const auto place_of = [](std::int64_t i) { return static_cast<std::size_t>(i) % tuning::window; };
  std::int64_t located = begin;
  for (std::int64_t i = begin; i < end; ++i) {
    while (located < std::min(i + tuning::touch_lead, end)) {
      for (const auto stop = std::min(located + tuning::burst, end); located < stop; ++located) {
        touch((ring[place_of(located)] = locate(located)).row);
      }
    }
    if (i + ahead < located) prefetch(ring[place_of(i + ahead)].row, 0, lead_bytes);
    use(i, ring[place_of(i)]);
  }
}

}  // namespace cuembed::detail::cpu

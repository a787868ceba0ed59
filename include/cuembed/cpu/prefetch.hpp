// Asks for rows before they are needed.
//
// A random row of a large table misses the TLB as well as the caches. Page walks overlap only when
// they start close together, so rows are first `touch`ed in bursts, far ahead; then their lines are
// prefetched at the pace of the arithmetic.
#pragma once

#include <algorithm>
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

}  // namespace cuembed::detail::cpu

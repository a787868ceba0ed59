// Asks Linux to back large results and tables with transparent huge pages.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "cuembed/detail/cpu/tuning.hpp"

namespace cuembed::detail::cpu {

/// For memory just allocated and about to be written in full, as NumPy does for its own arrays.
/// Faulting a large result in 4 kB at a time costs more than computing it.
inline void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] std::size_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr std::size_t page = tuning::huge_page_bytes;
  if (bytes < 2 * page) return;
  const std::size_t skipped = (0 - reinterpret_cast<std::uintptr_t>(memory)) % page;
  // Only advice: a kernel that refuses it changes nothing.
  madvise(static_cast<char*>(memory) + skipped, (bytes - skipped) / page * page, MADV_HUGEPAGE);
#endif
}

}  // namespace cuembed::detail::cpu

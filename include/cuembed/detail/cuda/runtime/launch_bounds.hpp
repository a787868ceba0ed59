// The limits on resident threads and blocks of the architecture that is being compiled.
#pragma once

#include "cuembed/detail/vec/config.hpp"

namespace cuembed::detail::cuda {

/// Caps `wanted` blocks for each multiprocessor at what fits, for the second argument of
/// `__launch_bounds__`. ptxas ignores a count that is too large, with a warning, and then nothing
/// caps the registers.
CUEMBED_HD constexpr int blocks_that_fit([[maybe_unused]] int threads, int wanted) {
#if defined(__CUDA_ARCH__)
  constexpr int architecture = __CUDA_ARCH__ / 10;
  constexpr bool is_large = architecture == 80 || architecture == 90 || architecture / 10 == 10;
  constexpr int most_threads = is_large ? 2048 : architecture > 80 ? 1536 : 1024;
  constexpr int most_blocks = is_large ? 32 : architecture >= 89 ? 24 : 16;
  const int most = most_threads / threads < most_blocks ? most_threads / threads : most_blocks;
  return wanted < most ? wanted : most;
#else
  return wanted;
#endif
}

}  // namespace cuembed::detail::cuda

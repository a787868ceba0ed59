// Runs a job of tables/cache/lists.hpp, on a grid that is small enough to cost little for an empty
// list.
#pragma once

#include <algorithm>

#include "cuembed/detail/base/checks.hpp"
#include "cuembed/detail/cuda/runtime/context.cuh"
#include "cuembed/detail/tables/cache/lists.hpp"

namespace cuembed::detail::cuda {

inline constexpr int list_threads = 1024;

template <class Job>
__global__ void __launch_bounds__(list_threads)
    list_kernel(const __grid_constant__ Job job, ListSize size, int group_bits) {
  await_earlier_kernels();
  const GridStride grid = grid_stride();
  const ThreadGroup group{static_cast<int>(grid.first) & ((1 << group_bits) - 1), 1 << group_bits};
  const std::int64_t count = size.get();
  CacheCounts counts;
  for (std::int64_t i = grid.first >> group_bits; i < count; i += grid.step >> group_bits) {
    job(i, group, counts);
  }
  counts.flush();
}

template <class Job>
void run_list(CudaContext& context, ListSize size, Mapping mapping, const Job& job) {
  constexpr int few_blocks = 8;
  constexpr int resident_threads = 2048;
  const bool is_few = mapping == Mapping::few_warps;
  const int threads = is_few ? list_threads : 256;
  const int group_bits = mapping == Mapping::thread_per_item ? 0 : bit_width(warp_lanes - 1);
  const std::int64_t most_blocks =
      is_few ? few_blocks : context.tuning.multiprocessors * resident_threads / threads;
  const auto blocks = ceil_div<std::int64_t>(size.most << group_bits, threads);
  launch(context, list_kernel<Job>, {std::min(blocks, most_blocks), threads}, job, size,
         group_bits);
}

/// A kernel that touched pageable memory would end the CUDA context.
inline void check_reachable(CudaContext& context, const Region& memory) {
  if (memory.rows == 0 || memory.bytes == 0) return;
  for (const std::intptr_t end : {memory.first, memory.end() - 1}) {
    const auto* const address = reinterpret_cast<const void*>(end);
    cudaPointerAttributes found{};
    check(cudaPointerGetAttributes(&found, address), "to look an address up");
    require(found.devicePointer == address, context.report.operation, "the GPU cannot reach ",
            memory.name, ": get it from cudaMallocHost, or pin it with cudaHostRegister");
  }
}

}  // namespace cuembed::detail::cuda

// Overwrites with NaN what a forward has made of bad entries. See tables/bad_bags.hpp.
#pragma once

#include <algorithm>
#include <cmath>

#include "cuembed/detail/cuda/runtime/context.cuh"
#include "cuembed/detail/tables/bad_bags.hpp"

namespace cuembed::detail::cuda {

/// By `count` threads, of which this is number `member`.
__device__ inline void fill_with_nan(const OutMatrix& m, int member, int count) {
  const OutFloats numbers{m.data, m.dtype};
  for (std::int64_t i = member; i < m.rows * m.width; i += count) {
    numbers.set(i / m.width * m.stride + i % m.width, NAN);
  }
}

/// The whole grid calls this. It searches the entries while the forward finishes, and then calls
/// `await_forward()`.
template <class Job, class Await>
__device__ void search_and_fill(const Job& job, const Await& await_forward) {
  const GridStride grid = grid_stride();
  const std::int64_t nnz = job.bags().nnz;
  bool has_bad_index = false;
#pragma unroll 4
  for (std::int64_t i = grid.first; i < nnz; i += grid.step) {
    has_bad_index |= job.spoiled_by(static_cast<std::int32_t>(i)).rows != 0;
  }
  const bool has_bad_cut = __syncthreads_or(check_bags(job.bags(), Reporter{}) ? 1 : 0) != 0;
  await_forward();
  // With a bad offset or bag id, no bag can be trusted.
  if (has_bad_cut) return fill_with_nan(job.out, threadIdx.x, blockDim.x);
  for (std::int64_t i = grid.first; has_bad_index && i < nnz; i += grid.step) {
    fill_with_nan(job.spoiled_by(static_cast<std::int32_t>(i)), 0, 1);
  }
}

template <class Job>
__global__ void fill_bad_bags_kernel(const Job job) {
  // The forward has already waited for the kernels that wrote the entries.
  search_and_fill(job, [] { await_earlier_kernels(); });
}

template <class Job>
void fill_bad_bags(CudaContext& context, const Job& job) {
  constexpr int threads = 256;
  constexpr int entries_each = 4;
  constexpr int most_blocks = 1024;
  if (job.out.rows == 0 || context.has_filled_bad_bags) return;
  const std::int64_t entries = std::max(job.bags().nnz, job.bags().batch);
  const auto blocks = ceil_div<std::int64_t>(entries, threads * entries_each);
  launch(context, fill_bad_bags_kernel<Job>, {std::min<std::int64_t>(blocks, most_blocks), threads},
         job);
}

}  // namespace cuembed::detail::cuda

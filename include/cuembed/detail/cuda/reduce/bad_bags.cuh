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
  // A block takes adjacent entries, which belong to few tables. Comparing an index with the rows of
  // the smallest of those is far quicker than finding its own table.
  const std::int64_t share = ceil_div<std::int64_t>(job.bags().nnz, gridDim.x);
  const std::int64_t first = share * blockIdx.x;
  const std::int64_t end = smaller<std::int64_t>(first + share, job.bags().nnz);
  const std::uint64_t safe =
      first < end ? job.safe_rows(static_cast<std::int32_t>(first), static_cast<std::int32_t>(end))
                  : 0;
  const auto is_suspect = [&](std::int64_t i) {
    return static_cast<std::uint64_t>(job.bags().indices[i]) >= safe;
  };
  bool has_suspect = false;
#pragma unroll 4
  for (std::int64_t i = first + threadIdx.x; i < end; i += blockDim.x) has_suspect |= is_suspect(i);
  bool has_bad_index = false;
  for (std::int64_t i = first + threadIdx.x; has_suspect && i < end; i += blockDim.x) {
    has_bad_index |= is_suspect(i) && job.spoiled_by(static_cast<std::int32_t>(i)).rows != 0;
  }
  const bool has_bad_cut = __syncthreads_or(check_bags(job.bags(), Reporter{}) ? 1 : 0) != 0;
  await_forward();
  // With a bad offset or bag id, no bag can be trusted.
  if (has_bad_cut) return fill_with_nan(job.out, threadIdx.x, blockDim.x);
  for (std::int64_t i = first + threadIdx.x; has_bad_index && i < end; i += blockDim.x) {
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

// The row copy engine. A row takes only the lanes it needs, and each lane moves several pieces.
#pragma once

#include <algorithm>

#include "cuembed/core/row_jobs.hpp"
#include "cuembed/cuda/context.cuh"
#include "cuembed/cuda/plan.hpp"

namespace cuembed::detail::cuda {

inline constexpr int copy_threads = 256;
inline constexpr int copy_rows_in_flight = 4;

/// A block takes a few rows in a slice of `1 << lane_bits` pieces.
template <int bytes, class Job>
__global__ void __launch_bounds__(copy_threads)
    copy_rows_kernel(const Job job, const Reporter report, const Matrix<std::uint16_t> out,
                     int lane_bits, unsigned slices, Overlap overlap) {
  constexpr int N = bytes / 2;
  if (!overlap.begin()) return;
  const int rows_at_once = copy_threads >> lane_bits;
  const std::int64_t piece =
      (std::int64_t{blockIdx.x % slices} << lane_bits) + (threadIdx.x & ((1 << lane_bits) - 1));
  const std::int64_t first =
      std::int64_t{blockIdx.x / slices} * rows_at_once * copy_rows_in_flight +
      (threadIdx.x >> lane_bits);
  if (piece * N >= out.width || first >= out.rows) return;

  // Rows past the end repeat the last one, which keeps the loads free of branches.
  vec<std::int64_t, copy_rows_in_flight> rows;
  CUEMBED_UNROLL
  for (int u = 0; u < copy_rows_in_flight; ++u)
    rows[u] = min(first + u * rows_at_once, out.rows - 1);
  const auto sources = job.locate(rows, report);
  vec<std::uint16_t, N> pieces[copy_rows_in_flight];
  CUEMBED_UNROLL
  for (int u = 0; u < copy_rows_in_flight; ++u) {
    const auto* source = static_cast<const std::uint16_t*>(sources[u]);
    pieces[u] = load_input<N>(source + piece * N, source != nullptr);
  }
  CUEMBED_UNROLL
  for (int u = 0; u < copy_rows_in_flight; ++u) {
    if (first + u * rows_at_once < out.rows) store_output(out.row(rows[u]) + piece * N, pieces[u]);
  }
}

/// Runs a job of core/row_jobs.hpp on several rows, with their reads in flight together.
template <class Job>
struct BatchedCopyJob {
  Job job;

  template <int N>
  __device__ __forceinline__ vec<const void*, N> locate(const vec<std::int64_t, N>& rows,
                                                        const Reporter& report) const {
    vec<std::int64_t, N> keys;
    CUEMBED_UNROLL
    for (int u = 0; u < N; ++u) keys[u] = job.read(rows[u]);
    vec<const void*, N> sources;
    Fault fault;
    CUEMBED_UNROLL
    for (int u = N - 1; u >= 0; --u) {
      sources[u] = job.locate(rows[u], keys[u], [&](const Fault& found) { fault = found; });
    }
    report(fault);
    return sources;
  }
};

template <class Job>
void copy_rows(CudaContext& context, const Job& job, OutMatrix out) {
  const int element = size_of(out.dtype);
  const int bytes = std::min(std::min(job.access_width(), access_width(out)) * element, 16);
  const Matrix<std::uint16_t> halves{static_cast<std::uint16_t*>(out.data), out.rows,
                                     out.width * element / 2, out.stride * element / 2};
  const auto run = [&](auto piece_bytes) {
    const std::int64_t pieces = out.width * element / piece_bytes;
    const int lane_bits = lane_bits_for(pieces, copy_threads);
    const auto slices = static_cast<unsigned>(ceil_div<std::int64_t>(pieces, 1 << lane_bits));
    const std::int64_t block_rows = (copy_threads >> lane_bits) * copy_rows_in_flight;
    const Overlap overlap = context.overlap;
    launch(context, copy_rows_kernel<decltype(piece_bytes)::value, BatchedCopyJob<Job>>,
           {overlap.blocks_for(ceil_div(out.rows, block_rows) * slices), copy_threads},
           BatchedCopyJob<Job>{job}, context.report, halves, lane_bits, slices, overlap);
  };
  if (bytes == 16) return run(std::integral_constant<int, 16>{});
  if (bytes >= 4) return run(std::integral_constant<int, 4>{});
  run(std::integral_constant<int, 2>{});
}

inline void zero_rows(CudaContext& context, OutMatrix out) {
  if (out.rows == 0) return;
  const std::int64_t row_bytes = out.width * size_of(out.dtype);
  const std::int64_t pitch = out.rows > 1 ? out.stride * size_of(out.dtype) : row_bytes;
  char* const lowest =
      static_cast<char*>(out.data) + std::min<std::int64_t>((out.rows - 1) * pitch, 0);
  check(std::abs(pitch) == row_bytes
            ? cudaMemsetAsync(lowest, 0, out.rows * row_bytes, context.stream)
            : cudaMemset2DAsync(lowest, std::abs(pitch), 0, row_bytes, out.rows, context.stream),
        "to clear an output");
}

}  // namespace cuembed::detail::cuda

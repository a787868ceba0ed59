// The row reduce engine: one dot product for each row, as in the weights' gradient. Jobs are
// described in engine/row_jobs.hpp.
//
// Each lane locates one row. A group of lanes then reduces the rows of all its members, a few at a
// time.
#pragma once

#include "cuembed/detail/cuda/reduce/plan.hpp"
#include "cuembed/detail/cuda/runtime/context.cuh"
#include "cuembed/detail/cuda/runtime/warp.cuh"
#include "cuembed/detail/engine/reducers.hpp"
#include "cuembed/detail/engine/row_jobs.hpp"

namespace cuembed::detail::cuda {

inline constexpr int row_reduce_threads = 128;

template <class Acc, int N>
__device__ __forceinline__ Acc dot(const vec<Acc, N>& a, const vec<Acc, N>& b) {
  Acc total = a[0] * b[0];
  CUEMBED_UNROLL
  for (int i = 1; i < N; ++i) total += a[i] * b[i];
  return total;
}

/// This lane's share of `rows` results: N columns in every `step`, from `column` up to `end`. It
/// has `rows * depth` loads in flight.
template <int N, int depth, int rows, class Job>
__device__ __forceinline__ void add_products(const Job& job,
                                             const typename Job::Operands (&operands)[rows],
                                             int column, int end, int step,
                                             vec<typename Job::Acc, rows>& sums) {
  using Acc = typename Job::Acc;
#pragma unroll 1
  for (; column < end; column += depth * step) {
    // Steps past the end repeat the first, which keeps the loads free of branches.
    const auto is_inside = [&](int d) { return d == 0 || column + d * step < end; };
    const auto column_of = [&](int d) { return is_inside(d) ? column + d * step : column; };
    decltype(job.template load<N>(operands[0], 0)) loaded[depth][rows];
    CUEMBED_UNROLL
    for (int d = 0; d < depth; ++d) {
      CUEMBED_UNROLL
      for (int r = 0; r < rows; ++r) loaded[d][r] = job.template load<N>(operands[r], column_of(d));
    }
    CUEMBED_UNROLL
    for (int d = 0; d < depth; ++d) {
      CUEMBED_UNROLL
      for (int r = 0; r < rows; ++r) {
        const auto factors = job.template factors<PortableMath, N>(operands[r], column_of(d));
        const Acc product = dot(widened<Acc, PortableMath>(loaded[d][r]), factors);
        sums[r] += is_inside(d) ? product : 0;
      }
    }
  }
}

/// Only the first `group_rows` lanes of a group locate a row. Wide rows use few, so that there are
/// enough warps to fill the GPU. Without the bound on blocks, the compiler would save registers by
/// loading one row at a time.
template <int N, class Job>
__global__ void __launch_bounds__(row_reduce_threads, blocks_that_fit(row_reduce_threads, 6))
    reduce_rows_kernel(const Job job, const Lookups lookups, const Reporter report,
                       LaneGroups groups, int group_rows, int width) {
  using Acc = typename Job::Acc;
  constexpr int in_flight = 4;
  await_earlier_kernels();
  check_bags(lookups, report);
  const std::int64_t own = (grid_stride().first >> groups.lane_bits) * group_rows + groups.member();
  const bool has_row = groups.member() < group_rows && own < lookups.nnz;
  typename Job::Operands located{};
  if (has_row) located = job.locate(static_cast<std::int32_t>(own), report);

  Acc result = 0;
  for (int first = 0; first < group_rows; first += in_flight) {
    typename Job::Operands operands[in_flight];
    CUEMBED_UNROLL
    for (int u = 0; u < in_flight; ++u) {
      operands[u] = from_lane(located, lane_id() - groups.member() + first + u);
      if (first + u >= group_rows) operands[u] = {};
    }
    vec<Acc, in_flight> sums{};
    add_products<N, 1>(job, operands, groups.member() * N, width, groups.lanes() * N, sums);
    sums = groups.sum(sums, all_lanes);
    CUEMBED_UNROLL
    for (int u = 0; u < in_flight; ++u) {
      if (groups.member() == first + u) result = sums[u];
    }
  }
  if (has_row) job.write(static_cast<std::int32_t>(own), result);
}

template <class Job>
void reduce_rows(CudaContext& context, const Lookups& lookups, const Job& job) {
  using T = typename Job::Element;
  with_columns_per_lane<T, false>(
      columns_per_lane(job.access_width(), sizeof(T)), [&](auto columns) {
        const int pieces = job.width() / columns;
        const LaneGroups groups{lane_bits_for(pieces)};
        const int group_rows = pieces > 2 * warp_lanes ? 4 : 1 << groups.lane_bits;
        const std::int64_t threads = ceil_div<std::int64_t>(lookups.nnz, group_rows)
                                     << groups.lane_bits;
        // Offsets are checked even without an index.
        const auto blocks =
            std::max<std::int64_t>(ceil_div<std::int64_t>(threads, row_reduce_threads), 1);
        launch(context, reduce_rows_kernel<decltype(columns)::value, Job>,
               {blocks, row_reduce_threads}, job, lookups, context.report, groups, group_rows,
               job.width());
      });
}

}  // namespace cuembed::detail::cuda

// The row reduce engine: one number for each row, summed across its columns.
//
// Each lane locates one row. A lane group then reduces its own members' rows, a few at a time.
#pragma once

#include "cuembed/core/reducers.hpp"
#include "cuembed/core/row_jobs.hpp"
#include "cuembed/cuda/context.cuh"
#include "cuembed/cuda/plan.hpp"
#include "cuembed/cuda/warp.cuh"

namespace cuembed::detail::cuda {

inline constexpr int row_reduce_threads = 128;

/// Only the first `group_rows` members of a group bring a row, so that wide rows fill the GPU.
template <int N, class Job>
__global__ void __launch_bounds__(row_reduce_threads)
    reduce_rows_kernel(const Job job, const Lookups lookups, const Reporter report,
                       LaneGroups groups, int group_rows, int width) {
  using Acc = typename Job::Acc;
  constexpr int in_flight = 4;
  await_earlier_kernels();
  check_cuts(lookups, report);
  const std::int64_t own = (grid_stride().first >> groups.lane_bits) * group_rows + groups.member();
  const bool has_row = groups.member() < group_rows && own < lookups.nnz;
  typename Job::Operands located{};
  if (has_row) located = job.locate(static_cast<std::int32_t>(own), report);

  Acc result = 0;
  for (int first = 0; first < group_rows; first += in_flight) {
    typename Job::Operands operands[in_flight];
    vec<Acc, N> sums[in_flight] = {};
    CUEMBED_UNROLL
    for (int u = 0; u < in_flight; ++u) {
      operands[u] = from_lane(located, lane_id() - groups.member() + first + u);
      if (first + u >= group_rows) operands[u] = {};
    }
    for (int column = groups.member() * N; column < width; column += groups.lanes() * N) {
      vec<typename Job::Element, N> loaded[in_flight];
      CUEMBED_UNROLL
      for (int u = 0; u < in_flight; ++u) loaded[u] = job.template load<N>(operands[u], column);
      CUEMBED_UNROLL
      for (int u = 0; u < in_flight; ++u) {
        sums[u] = job.template multiply_add<PortableMath>(operands[u], column, loaded[u], sums[u]);
      }
    }
    CUEMBED_UNROLL
    for (int u = 0; u < in_flight; ++u) {
      Acc total = sum(sums[u]);
      for (int distance = 1; distance < groups.lanes(); distance *= 2) {
        total += __shfl_xor_sync(all_lanes, total, distance);
      }
      if (groups.member() == first + u) result = total;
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

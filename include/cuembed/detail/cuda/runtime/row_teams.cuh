// Runs a job of engine/row_teams.hpp on each row, with a lane group to a row.
#pragma once

#include <algorithm>

#include "cuembed/detail/cuda/reduce/plan.hpp"
#include "cuembed/detail/cuda/runtime/context.cuh"
#include "cuembed/detail/cuda/runtime/warp.cuh"
#include "cuembed/detail/engine/reducers.hpp"

namespace cuembed::detail::cuda {

struct LaneTeam {
  static constexpr int block = 2;

  LaneGroups groups;

  __device__ int size() const { return groups.lanes(); }
  __device__ int member() const { return groups.member(); }

  template <class Value>
  __device__ Value join(Value value) const {
    for (int distance = 1; distance < size(); distance *= 2) {
      value.merge(map_words(value, [&](std::uint32_t word) {
        return __shfl_xor_sync(groups.own_lanes(), word, distance);
      }));
    }
    return value;
  }
};

template <class Job>
__global__ void row_teams_kernel(const Job job, std::int64_t rows, LaneGroups groups,
                                 const Reporter report) {
  await_earlier_kernels();
  const GridStride grid = grid_stride();
  for (std::int64_t row = grid.first >> groups.lane_bits; row < rows;
       row += grid.step >> groups.lane_bits) {
    report({job.template run<PortableMath>(row, LaneTeam{groups}), 0, row});
  }
}

template <class Job>
void run_row_teams(CudaContext& context, std::int64_t rows, std::int64_t width, const Job& job) {
  constexpr int threads = 256;
  constexpr int most_blocks = 1 << 20;
  // A lane takes at least two blocks of columns, so that the shuffles cost less than the columns
  // do.
  const LaneGroups groups{lane_bits_for(ceil_div<std::int64_t>(width, 2 * LaneTeam::block))};
  const auto blocks = ceil_div<std::int64_t>(rows, threads >> groups.lane_bits);
  launch(context, row_teams_kernel<Job>, {std::min<std::int64_t>(blocks, most_blocks), threads},
         job, rows, groups, context.report);
}

}  // namespace cuembed::detail::cuda

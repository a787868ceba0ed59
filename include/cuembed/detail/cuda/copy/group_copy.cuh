// Many row copies in one launch. Their descriptions travel as the kernel's arguments, so there is
// no upload and no scratch, and a graph captures them by value.
#pragma once

#include <algorithm>
#include <vector>

#include "cuembed/detail/cuda/copy/row_copy.cuh"
#include "cuembed/detail/engine/groups.hpp"

namespace cuembed::detail::cuda {

struct PlannedSelect {
  IndexSelect select;
  CopyPlan plan;
};

/// The members of one launch: as many as fit in `bytes` of kernel arguments, less 64 for the other
/// arguments.
template <int bytes>
struct GroupLaunch {
  static constexpr int capacity = (bytes - 64) / (sizeof(PlannedSelect) + sizeof(std::uint32_t));

  int first_member;
  int count;
  bool nan_if_bad;
  std::uint32_t first_blocks[capacity];
  PlannedSelect members[capacity];
};

template <int lanes, int bytes>
__global__ void __launch_bounds__(copy_threads, blocks_that_fit(copy_threads, copy_resident_blocks))
    copy_group_kernel(const Reporter report, const __grid_constant__ GroupLaunch<bytes> group) {
  const int i = last_where(group.count, [&](int m) { return group.first_blocks[m] <= blockIdx.x; });
  const PlannedSelect member = group.members[i];
  await_earlier_kernels();
  copy_pieces<lanes>(member_job(group.first_member + i, member.select, group.nan_if_bad),
                     member.select.out, member.plan, blockIdx.x - group.first_blocks[i], report);
}

template <int lanes, int bytes>
void launch_group(CudaContext& context, const std::vector<IndexSelect>& group, bool nan_if_bad) {
  const auto size = static_cast<int>(group.size());
  GroupLaunch<bytes> some{};
  some.nan_if_bad = nan_if_bad;
  for (; some.first_member < size; some.first_member += some.count) {
    some.count = std::min(size - some.first_member, GroupLaunch<bytes>::capacity);
    std::int64_t blocks = 0;
    for (int i = 0; i < some.count; ++i) {
      const IndexSelect& select = group[some.first_member + i];
      some.members[i] = {select, plan_copy(member_job(i, select), select.out)};
      some.first_blocks[i] = static_cast<std::uint32_t>(blocks);
      blocks += some.members[i].plan.blocks(select.out.rows);
    }
    launch(context, copy_group_kernel<lanes, bytes>, {blocks, copy_threads}, context.report, some);
  }
}

template <int lanes = warp_lanes>
void copy_group(CudaContext& context, const std::vector<IndexSelect>& group,
                bool nan_if_bad = false) {
  // A kernel's arguments may take 4 kB, and from CUDA 12.1 on 32 kB.
  constexpr int few = 4096;
  constexpr int many = CUDART_VERSION >= 12010 ? 32760 : few;
  group.size() <= std::size_t{GroupLaunch<few>::capacity}
      ? launch_group<lanes, few>(context, group, nan_if_bad)
      : launch_group<lanes, many>(context, group, nan_if_bad);
}

}  // namespace cuembed::detail::cuda

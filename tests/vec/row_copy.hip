// The row copy and the group select, with their launches, for hipcc to compile.
#include "cuembed/detail/cuda/copy/group_copy.cuh"

namespace cuembed::detail::cuda {

static_assert(warp_lanes == 64);

void look_up(CudaContext& context, const LookUpRows& job, OutMatrix out) {
  zero_rows(context, out);
  copy_rows(context, job, out);
}

void select_group(CudaContext& context, const std::vector<IndexSelect>& group) {
  copy_group(context, group);
}

}  // namespace cuembed::detail::cuda

#pragma once

#include <vector>

#include "cuembed/detail/cpu/copy/group_copy.hpp"
#include "cuembed/detail/engine/group_checks.hpp"
#include "cuembed/detail/ops/backends.hpp"
#include "cuembed/detail/ops/declarations.hpp"

#if defined(__CUDACC__)
#include "cuembed/detail/cuda/copy/group_copy.cuh"
#endif

namespace cuembed::detail {

template <class Device>
void run_group_select(const Device& device, const std::vector<IndexSelect>& group,
                      bool nan_if_bad) {
  constexpr Operation operation = Operation::group_index_select;
  GroupChecks checks(operation, Context<Device>::on_gpu);
  for (const IndexSelect& member : group) {
    checks.indices(member.indices, member.out.rows);
    checks.input("input", member.input);
    checks.output("out", member.out, member.input.width);
    require(member.out.dtype == member.input.dtype, operation, "out of member ",
            &member - group.data(), " has another type than its input");
  }
  checks.finish();

  Context<Device> context(device, operation);
  copy_group(context, group, nan_if_bad);
}

}  // namespace cuembed::detail

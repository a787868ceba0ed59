/// Selects rows from many matrices, or adds rows to them, each by its own indices.
///
///     cuembed::group_index_select(device, {{users, user_ids, user_rows},
///                                          {items, item_ids, item_rows}});
///
/// The members of a group may differ in rows, width, alignment, index type and number of indices. A
/// group has fewer than 2^31 indices in all. No output overlaps another, or any member's input.
/// Errors are as in forward.hpp, and a bad index is reported with its member.
#pragma once

#include <vector>

#include "cuembed/detail/cuda/scratch/group_add.hpp"
#include "cuembed/detail/ops/declarations.hpp"

#if !defined(CUEMBED_PRECOMPILED)
#include "cuembed/detail/ops/group_add.hpp"
#include "cuembed/detail/ops/group_select.hpp"
#endif

namespace cuembed {

/// For each `IndexSelect{input, indices, out}`, row i of `out` becomes row `indices[i]` of `input`,
/// whose type it has. On the GPU a bad index gives zeros or, with `nan_if_bad`, NaN. It needs no
/// scratch, and one launch for every 281 members (34 before CUDA 12.1).
template <class Device>
void group_index_select(const Device& device, const std::vector<IndexSelect>& group,
                        bool nan_if_bad = false) {
  detail::run_group_select(device, group, nan_if_bad);
}

/// For each `IndexAdd<T>{target, indices, values}`, row i of `values` is added to row `indices[i]`
/// of `target`, which may be of any float type. The values of one row are summed first, in float32
/// (float64 for such values), so the row is rounded once and its bits never vary. After a bad
/// index, no target has changed. The targets have fewer than 2^32 - 1 rows in all.
template <class Device, class T>
void group_index_add(const Device& device, const std::vector<IndexAdd<T>>& group) {
  detail::run_group_add(device, detail::as_input(group), false);
}

/// The `Cuda::scratch` that `group_index_add` needs. Reads only sizes and types.
template <class T>
std::size_t group_index_add_scratch_bytes(const std::vector<IndexAdd<T>>& group) {
  return detail::cuda::group_add_scratch(detail::AddLayout(group));
}

}  // namespace cuembed

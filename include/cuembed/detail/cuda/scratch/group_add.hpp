// The scratch of a group index add. This is plain C++, so it needs neither nvcc nor a device.
#pragma once

#include "cuembed/detail/cuda/scratch/parts.hpp"
#include "cuembed/detail/engine/group_add.hpp"
#include "cuembed/detail/tables/lookups.hpp"

namespace cuembed::detail::cuda {

inline std::size_t group_add_scratch(const AddLayout& layout) {
  for (const AddMember& member : layout.members) {
    checked_row_shape(Operation::group_index_add, member.values);
  }
  if (layout.batch.nnz == 0) return 0;
  Arena arena;
  arena.take<AddMember>(layout.shape.count);
  lay_out_transposed(arena, layout.batch, {});
  const std::size_t lasting = arena.mark();
  take_keys(arena, layout.batch.nnz, layout.batch.num_rows);
  count_sort_by_row(arena, layout.batch, Mode::sum);
  arena.rewind(lasting);
  count_parts<Sum>(arena, layout.shape, Pass::backward);
  return arena.bytes_needed();
}

}  // namespace cuembed::detail::cuda

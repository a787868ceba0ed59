#pragma once

#include <vector>

#include "cuembed/detail/engine/group_add.hpp"
#include "cuembed/detail/engine/group_checks.hpp"
#include "cuembed/detail/ops/backends.hpp"
#include "cuembed/detail/ops/declarations.hpp"
#include "cuembed/detail/tables/lookups.hpp"

namespace cuembed::detail {

/// Sorts the group's entries by target and row.
template <class Ctx>
TransposedView sort_group(Ctx& context, const AddLayout& layout, const AddMember* members) {
  const Lookups& batch = layout.batch;
  const TransposedView transposed = lay_out_transposed(context, batch, {});
  const std::size_t lasting = context.mark();
  const OutIntegers keys = take_keys(context, batch.nnz, batch.num_rows);
  const WriteMemberKeys<decltype(context.report)> write{members, layout.shape.count, batch.nnz,
                                                        context.report, keys};
  for_each(context, write.calls, write);
  sort_by_row(context, batch.with_indices(keys), transposed);
  context.rewind(lasting);
  return transposed;
}

template <class Device, class T>
void run_group_add(const Device& device, const std::vector<IndexAdd<T>>& group, bool onto_zeros) {
  using Ctx = Context<Device>;
  constexpr Operation operation = Operation::group_index_add;
  GroupChecks checks(operation, Ctx::on_gpu);
  for (const IndexAdd<T>& member : group) {
    checks.indices(member.indices, member.values.rows);
    checks.input("values", member.values);
    checks.output("target", member.target, member.values.width);
  }
  checks.finish();
  const AddLayout layout(group);
  require(layout.batch.num_rows < UINT32_MAX, operation,
          "the targets must have fewer than 2^32 - 1 rows in all, got ", layout.batch.num_rows);

  Ctx context(device, operation);
  if (layout.batch.nnz == 0) return;
  if constexpr (!Ctx::on_gpu) {
    for (int m = 0; m < layout.shape.count; ++m) {
      check_indices(
          context, lookup_of_rows(group[m].indices, group[m].values.rows, group[m].target.rows, m));
    }
  }
  auto* const placed = context.template take<AddMember>(layout.shape.count);
  upload(context, layout.members, placed);
  const TransposedView transposed = sort_group(context, layout, placed);
  gather_reduce_parts(context, MemberParts<Element<T>>{placed, transposed, onto_zeros},
                      layout.shape, Sum<Wide<Element<T>>>{});
}

}  // namespace cuembed::detail

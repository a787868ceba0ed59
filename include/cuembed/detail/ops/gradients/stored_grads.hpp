// The ordering step of `apply`, which does not depend on the gradients' type or on the rule.
#pragma once

#include "cuembed/detail/ops/transpose.hpp"

namespace cuembed::detail {

template <class Ctx>
SortedGrads sort_stored_grads(Ctx& context, const Tables& tables, const StoredBatch& batch) {
  StoredView grads{nullptr, tables.table_count(), batch.parts[0]};
  if (tables.is_set()) {
    auto* const uploaded = context.template take<StoredPart>(grads.count);
    upload(context, batch.parts, uploaded);
    grads.parts = uploaded;
  }
  const Lookups rows = lookup_of_rows(nullptr, batch.nnz, tables.total_rows);
  TransposeShape shape;
  shape.tables = tables.is_set() ? tables.table_count() : 0;
  const TransposedView transposed = lay_out_transposed(context, rows, shape);
  const std::size_t lasting = context.mark();
  const OutIntegers keys = take_keys(context, batch.nnz, tables.total_rows);
  for_each(context, batch.nnz,
           WriteStoredKey<decltype(context.report)>{grads, tables.view, context.report, keys});
  sort_keys<AnyTraits>(context, tables, {rows, tables.view, rows.batch, false},
                       rows.with_indices(keys), transposed);
  for_each(context, grads.count, CopyFaultyMark{grads, &transposed.summary->faulty});
  context.rewind(lasting);
  return {transposed, grads.parts};
}

}  // namespace cuembed::detail

// A stored gradient is the output gradient of a plain lookup of its rows, so it is applied by a
// transpose of those and a step.
#pragma once

#include "cuembed/detail/ops/step.hpp"

namespace cuembed::detail {

struct ClearVeto {
  std::int32_t* veto;

  CUEMBED_HD void operator()(std::int32_t /*only*/) const { *veto = 0; }
};

/// One more than the rows, for the gradient's mark.
template <class Report>
struct VetoBadRow {
  Lookups rows;
  const std::int32_t* faulty;
  Report report;
  std::int32_t* veto;

  CUEMBED_HD void operator()(std::int32_t i) const {
    if (i == rows.nnz) {
      if (faulty != nullptr && *faulty != 0) *veto = 1;
    } else if (rows.is_bad(rows.indices[i])) {
      report(rows.index_fault(rows.indices[i], i));
      *veto = 1;
    }
  }
};

template <class G>
struct NameNonZeroRow {
  Matrix<const G> values;
  std::int32_t* rows;

  CUEMBED_HD void operator()(std::int32_t row) const {
    std::int64_t column = 0;
    while (column < values.width && cast<Wide<G>>(values.row(row)[column]) == 0) ++column;
    rows[row] = column < values.width ? row : -1;
  }
};

template <class G, class Ctx>
TransposedView sort_stored(Ctx& context, const StoredGrad& grad, std::int64_t num_rows) {
  Lookups rows = stored_rows(grad, num_rows);
  if (!grad.rows) {
    auto* const named = context.template take<std::int32_t>(rows.nnz);
    for_each(context, rows.nnz, NameNonZeroRow<G>{grad.values.template as<G>(), named});
    rows.indices = named;
  }
  const TransposedView transposed = lay_out_transposed(context, rows, {});
  const std::size_t lasting = context.mark();
  sort_by_row(context, rows, transposed);
  if constexpr (!Ctx::on_gpu) context.rewind(lasting);
  return transposed;
}

/// Updates of one table each, as the parts of one piece of work on the CPU.
template <class Parts>
struct EachUpdate {
  std::vector<Parts> updates;

  auto operator()(int table) const { return updates[table](0); }
  void done() const { updates.back().done(); }
};

template <class Device, class G, class Rule>
void run_apply(const Device& device, const Update<Rule>& update, const SetLayout& layout,
               const std::vector<StoredGrad>& grads) {
  using Ctx = Context<Device>;
  constexpr Operation operation = Operation::apply;
  const SetFacts& set = SetAccess::on(operation, layout, Ctx::on_gpu);
  require(grads.size() == set.tables.size(), operation, "there are ", grads.size(),
          " gradients for ", set.tables.size(), " tables");
  std::vector<Region> inputs;
  for (int i = 0; i < set.table_count(); ++i) {
    const OutMatrix table = set.tables[i].matrix;
    const StoredGrad& grad = grads[i];
    require(grad.values.dtype == dtype_of<G>(), operation, "gradient ", i,
            " has another type than the call names");
    const bool is_dense = !grad.rows && grad.values.rows > 0;
    check_shape(operation, "the gradient", grad.values, is_dense ? table.rows : grad.values.rows,
                table.width);
    check_sortable(operation, stored_rows(grad, table.rows));
    inputs.push_back(region("the gradient", grad.values));
  }
  check_update(operation, update, set, dtype_of<G>(), inputs, Ctx::on_gpu);

  // Every gradient is checked before any is applied.
  Ctx context(device, operation);
  auto* const veto = context.template take<std::int32_t>(1);
  for_each(context, 1, ClearVeto{veto});
  for (int i = 0; i < set.table_count(); ++i) {
    Lookups rows = stored_rows(grads[i], set.tables[i].matrix.rows);
    if (!grads[i].rows) rows.nnz = rows.batch = 0;
    check_entries(context, rows);
    for_each(context, std::int64_t{rows.nnz} + 1,
             VetoBadRow<decltype(context.report)>{rows, grads[i].faulty, context.report, veto});
  }

  const auto prepare = [&](int i) {
    const TransposedView transposed = sort_stored<G>(context, grads[i], set.tables[i].matrix.rows);
    const TablesUpdate<Rule> one{update, set.view, set.total_elements,
                                 veto,   i,        i + 1 == set.table_count()};
    return prepare_update(context, set, one,
                          GradientRows<G>{{grads[i].values.template as<G>()}, {}}, transposed);
  };
  if constexpr (Ctx::on_gpu) {
    const std::size_t lasting = context.mark();
    for (int i = 0; i < set.table_count(); ++i, context.rewind(lasting)) {
      const auto one = prepare(i);
      const SetLayout alone = SetLayout::of_one(set.tables[i].matrix);
      gather_reduce_parts(context, one,
                          table_parts(SetAccess::of(alone), grads[i].values, one.transposed.nnz),
                          Sum<Wide<G>>{});
    }
  } else {
    // The CPU allocates as it goes, so it prepares every table's update before it makes any.
    EachUpdate<decltype(prepare(0))> all;
    for (int i = 0; i < set.table_count(); ++i) all.updates.push_back(prepare(i));
    gather_reduce_parts(context, all, table_parts(set, grads[0].values, 0), Sum<Wide<G>>{});
  }
}

}  // namespace cuembed::detail

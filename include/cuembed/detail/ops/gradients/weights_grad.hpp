#pragma once

#include "cuembed/detail/ops/resolve.hpp"
#include "cuembed/detail/ops/transpose.hpp"

#if !defined(CUEMBED_PRECOMPILED)
#include "cuembed/detail/ops/gradients/row_dots.hpp"
#endif

namespace cuembed::detail {

/// A weight also moves its bag's divisor: with d = row . gradient, the result is
/// (d - the bag's weighted mean of d) / the bag's total weight.
struct WriteMeanWeightGrad {
  Lookups lookups;
  const double* dots;
  StoreBagTotals bags;
  OutFloats out;

  CUEMBED_HD void operator()(std::int32_t position) const {
    double result = 0;
    if (lookups.covers(position) && lookups.is_present(lookups.indices[position])) {
      const std::int32_t bag = lookups.bag_of(position);
      const double total = bags.totals[bag];
      if (total != 0) result = (dots[position] - bags.sums[bag] / total) / total;
    }
    out.set(position, result);
  }
};

template <class Traits, class Ctx>
void dot_formats(Ctx& context, const Tables& tables, const TableLookups& lookups,
                 InMatrix grad_output, OutFloats out) {
  const std::uint32_t* order = nullptr;
  if constexpr (Ctx::on_gpu && Traits::may_be_lone) {
    if (grad_output.dtype == tables.dtype) order = order_by_row(context, tables, lookups.all);
  }
  if constexpr (std::is_void_v<typename Traits::Stored>) {
    for (const FormatGroup& group : tables.formats) {
      with_dtype(group.format.dtype, [&](auto type) {
        dot_rows<typename decltype(type)::type, Traits>(context, tables, lookups, grad_output, out,
                                                        order);
      });
    }
  } else {
    dot_rows<typename Traits::Stored, Traits>(context, tables, lookups, grad_output, out, order);
  }
}

template <class Traits, class Device>
void run_weights_grad(const Device& device, InMatrix grad_output, const Tables& tables,
                      const Bags& bags, OutFloats out) {
  constexpr Operation operation = Operation::weights_grad;
  require(tables.mode() != Mode::max, operation,
          "mode max takes no weights, so they have no gradient");
  check_trainable(operation, tables);
  check_tables(operation, tables, Context<Device>::on_gpu);
  const TableLookups raw = make_lookups(operation, tables, bags);
  check_shape(operation, "grad_output", grad_output, raw.output_rows(), tables.output_columns);
  require(out || raw.all.nnz == 0, operation, "out is null");
  check_dtype(operation, "out", out.dtype);
  const Region output = region("out", out, raw.all.nnz);
  check_apart(operation, output, tables);
  check_apart(operation, output, region("grad_output", grad_output));
  check_apart(operation, output, raw.all);

  Context<Device> context(device, operation);
  const bool has_means = tables.modes.has(Mode::mean);
  const Batches rows =
      with_rows_for_ids<Traits>(context, tables, {raw, checked<Traits>(context, raw, has_means)});
  const TableLookups& given = rows.given;
  Lookups ordered = rows.ordered.all;
  const TableLookups resolved =
      resolve_lookups<Traits>(context, tables, given, given, Purpose::peek);
  if (!has_means) return dot_formats<Traits>(context, tables, resolved, grad_output, out);
  Lookups bags_of_rows = given.all;
  auto* dots = context.template take<double>(given.all.nnz);
  const StoreBagTotals per_bag{context.template take<double>(given.all.batch),
                               context.template take<double>(given.all.batch)};
  dot_formats<Traits>(context, tables, resolved, grad_output, dots);
  if constexpr (Traits::may_be_set) {
    if (tables.is_set()) {
      const OutIntegers keys = write_keys(context, tables, given);
      bags_of_rows = given.with_keys(given.all, keys, tables.total_rows);
      ordered = given.with_keys(ordered, keys, tables.total_rows);
    }
  }
  sum_bags(context, ordered, dots, per_bag);
  if constexpr (Traits::may_be_set) {
    if (tables.is_set()) for_each(context, given.all.batch, DivideOnlyMeans{given, per_bag});
  }
  for_each(context, given.all.nnz, WriteMeanWeightGrad{bags_of_rows, dots, per_bag, out});
}

}  // namespace cuembed::detail

#pragma once

#include "cuembed/detail/engine/row_jobs.hpp"
#include "cuembed/detail/ops/resolve.hpp"
#include "cuembed/detail/ops/transpose.hpp"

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

template <class T, class Traits, class Device>
void run_weights_grad(const Device& device, InMatrix grad_output, const Tables& lone,
                      const Bags& bags, OutFloats out) {
  constexpr Operation operation = Operation::weights_grad;
  const Mode mode = lone.mode();
  require(mode != Mode::max, operation, "mode max takes no weights, so they have no gradient");
  check_tables(operation, lone, Context<Device>::on_gpu);
  const TableLookups given = make_lookups(operation, lone, bags);
  check_shape(operation, "grad_output", grad_output, given.batch, lone.output_columns);
  require(out || given.all.nnz == 0, operation, "out is null");
  check_dtype(operation, "out", out.dtype);
  const Region output = region("out", out, given.all.nnz);
  check_apart(operation, output, lone);
  check_apart(operation, output, region("grad_output", grad_output));
  check_apart(operation, output, given.all);

  Context<Device> context(device, operation);
  check_entries(context, given.all);
  const TableLookups resolved = resolve_lookups<Traits>(context, lone, given, given, Purpose::peek);
  const Lookups& lookups = resolved.all;
  const auto table = InMatrix(resolved.tables.lone_table.matrix).as<T>();
  if (mode != Mode::mean) {
    return reduce_rows(context, lookups, RowDots<T>{lookups, table, grad_output, out});
  }
  const Lookups ordered = in_bag_order(context, lookups);
  auto* dots = context.template take<double>(lookups.nnz);
  const StoreBagTotals per_bag{context.template take<double>(lookups.batch),
                               context.template take<double>(lookups.batch)};
  reduce_rows(context, lookups, RowDots<T>{lookups, table, grad_output, dots});
  sum_bags(context, ordered, dots, per_bag);
  for_each(context, lookups.nnz, WriteMeanWeightGrad{lookups, dots, per_bag, out});
}

}  // namespace cuembed::detail

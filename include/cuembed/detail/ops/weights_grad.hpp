#pragma once

#include "cuembed/detail/engine/row_jobs.hpp"
#include "cuembed/detail/ops/cache.hpp"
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

template <class Device, class T>
void run_weights_grad(const Device& device, InMatrix grad_output, Matrix<const T> table,
                      const Bags& bags, Mode mode, OutFloats out, const SetLayout* cached) {
  constexpr Operation operation = Operation::weights_grad;
  require(mode != Mode::max, operation, "mode max takes no weights, so they have no gradient");
  check_table(operation, "table", table, Context<Device>::on_gpu);
  Lookups lookups = make_lookups(operation, bags, mode, table.rows);
  check_shape(operation, "grad_output", grad_output, lookups.batch, table.width);
  require(out || lookups.nnz == 0, operation, "out is null");
  const Region output = region("out", out, lookups.nnz);
  check_apart(operation, output, region("table", table));
  check_apart(operation, output, region("grad_output", grad_output));
  check_apart(operation, output, lookups);
  const SetFacts* const set = checked_cache<Context<Device>>(operation, cached, output);

  Context<Device> context(device, operation);
  check_entries(context, lookups);
  if (set != nullptr) {
    lookups = through_cache(context, *set, table, lookups, lookups, Purpose::peek);
  }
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

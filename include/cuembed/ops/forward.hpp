#pragma once

#include "cuembed/core/row_jobs.hpp"
#include "cuembed/ops/transpose.hpp"

namespace cuembed::detail {

template <class Ctx, class T>
void pool_rows(Ctx& context, const Lookups& ordered, Matrix<const T> table, Mode mode,
               OutMatrix out, Sums sums, std::int32_t* winners) {
  const MatrixRows<T> source{table};
  const bool is_fixed = ordered.layout == Layout::fixed;
  if (is_fixed && ordered.nnz == 0) return zero_rows(context, out);
  if (is_fixed && ordered.hotness == 1 && !ordered.weights && winners == nullptr &&
      out.dtype == dtype_of<T>()) {
    return copy_rows(context, LookUpRows{ordered, table}, out);
  }
  if (mode == Mode::max) {
    return gather_reduce(context, ordered, source, Max<Wide<T>>{}, StoreMax{out, winners});
  }
  const auto add_up = [&](auto type) {
    using Acc = typename decltype(type)::type;
    if (mode == Mode::mean) {
      gather_reduce(context, ordered, source, SumAndTotal<Acc>{}, StoreMean{out});
    } else {
      gather_reduce(context, ordered, source, Sum<Acc>{}, StoreSum{out});
    }
  };
  sums == Sums::table_type ? add_up(Type<T>{}) : add_up(Type<Wide<T>>{});
}

template <class Device, class T>
Transposed run_forward(const Device& device, Matrix<const T> table, const Bags& bags, Mode mode,
                       OutMatrix out, Sums sums, const Buffer* storage) {
  using Ctx = Context<Device>;
  constexpr Operation operation = Operation::forward;
  check_input(operation, "table", table);
  const Lookups lookups = make_lookups(operation, bags, mode, table.rows);
  check_output(operation, "out", out, lookups.batch, table.width);
  check_apart(operation, region("out", out), region("table", table));
  check_apart(operation, region("out", out), lookups);

  Transposed t;
  Runs runs;
  if (storage != nullptr) {
    check_apart(operation, region("storage", *storage), region("table", table));
    check_apart(operation, region("storage", *storage), region("out", out));
    t = place_transpose<Ctx>(operation, lookups, mode, table.width, *storage);
    runs = TransposedAccess::runs(operation, t, Ctx::on_gpu);
  }

  Ctx context(device, operation);
  check_entries(context, lookups);
  const Lookups ordered = in_bag_order(context, lookups);
  pool_rows(context, ordered, table, mode, out, sums, runs.winners);
  if (storage != nullptr) {
    if (mode == Mode::mean) sum_bags(context, ordered, nullptr, {runs.totals, nullptr});
    sort_by_row(context, lookups, runs);
  }
  return t;
}

}  // namespace cuembed::detail

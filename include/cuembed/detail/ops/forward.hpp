#pragma once

#include "cuembed/detail/ops/cache.hpp"
#include "cuembed/detail/ops/pooling.hpp"
#include "cuembed/detail/ops/transpose.hpp"
#include "cuembed/detail/tables/set/bad_bags.hpp"

namespace cuembed::detail {

template <class Ctx, class Table>
Lookups checked_forward(const Table& table, const Bags& bags, Mode mode, OutMatrix out) {
  constexpr Operation operation = Operation::forward;
  check_table(operation, "table", table, Ctx::on_gpu);
  const Lookups lookups = make_lookups(operation, bags, mode, table.rows);
  check_output(operation, "out", out, lookups.batch, table.width);
  check_apart(operation, region("out", out), region("table", table));
  check_apart(operation, region("out", out), lookups);
  return lookups;
}

template <class Device, class T>
Transposed run_forward(const Device& device, Matrix<const T> table, const Bags& bags, Mode mode,
                       OutMatrix out, Sums sums, const Buffer* storage, const SetLayout* cached) {
  using Ctx = Context<Device>;
  constexpr Operation operation = Operation::forward;
  const Lookups lookups = checked_forward<Ctx>(table, bags, mode, out);
  const SetFacts* const set = checked_cache<Ctx>(operation, cached, region("out", out));

  Transposed t;
  TransposedView transposed;
  if (storage != nullptr) {
    check_apart(operation, region("storage", *storage), region("table", table));
    check_apart(operation, region("storage", *storage), region("out", out));
    checked_cache<Ctx>(operation, cached, region("storage", *storage));
    t = place_transpose<Ctx>(operation, lookups, transpose_shape(lookups, mode, table.width),
                             *storage);
    transposed = TransposedAccess::view(operation, t, Ctx::on_gpu);
  }

  Ctx context(device, operation);
  check_entries(context, lookups);
  const Lookups ordered = in_bag_order(context, lookups);
  const Lookups pooled =
      set != nullptr ? through_cache(context, *set, table, lookups, ordered, Purpose::forward)
                     : ordered;
  // The sort comes last unless the two overlap, so that what it writes stays in the cache.
  bool sorts_first = false;
  if (storage != nullptr) {
    if (mode == Mode::mean) sum_bags(context, ordered, nullptr, {transposed.totals, nullptr});
    if constexpr (Ctx::on_gpu) {
      const auto row_bytes = static_cast<double>(table.width * sizeof(T));
      sorts_first = context.overlap_sort_and_pooling(lookups.nnz, row_bytes * lookups.nnz);
    }
  }
  if (sorts_first) sort_by_row(context, lookups, transposed);
  pool_rows(context, pooled, MatrixRows<T>{table}, mode, out, sums, transposed.winners);
  if (bags.nan_if_bad) fill_bad_bags(context, BadBags{lookups, out});
  if (storage != nullptr && !sorts_first) sort_by_row(context, lookups, transposed);
  return t;
}

}  // namespace cuembed::detail

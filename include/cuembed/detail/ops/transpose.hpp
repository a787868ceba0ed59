#pragma once

#include "cuembed/detail/base/checks.hpp"
#include "cuembed/detail/engine/sinks.hpp"
#include "cuembed/detail/ops/backends.hpp"
#include "cuembed/detail/ops/declarations.hpp"

namespace cuembed::detail {

/// Bags whose entries can be walked one bag after another.
template <class Ctx>
Lookups in_bag_order(Ctx& context, const Lookups& lookups) {
  return lookups.layout == Layout::coo ? group_by_bag(context, lookups) : lookups;
}

/// For each bag, the total of its weights and, if asked, the weighted sum of `values`.
template <class Ctx>
void sum_bags(Ctx& context, const Lookups& ordered, const double* values, StoreBagTotals sink) {
  if (ordered.nnz == 0) return;
  gather_reduce(context, ordered, PositionValues(values), SumAndTotal<double>{}, sink);
}

template <class Ctx>
Transposed place_transpose(Operation operation, const Lookups& lookups, const TransposeShape& shape,
                           Buffer storage) {
  check_apart(operation, region("storage", storage), lookups);
  return TransposedAccess::make(operation, lookups, shape, storage, Ctx::on_gpu);
}

inline void check_needs_no_winners(bool has_max) {
  require(!has_max, Operation::transpose,
          "the transpose of mode max holds the winners, so only forward can make it");
}

template <class Device>
Transposed run_transpose(const Device& device, const Bags& bags, std::int64_t num_rows, Mode mode,
                         Buffer storage) {
  using Ctx = Context<Device>;
  constexpr Operation operation = Operation::transpose;
  check_needs_no_winners(mode == Mode::max);
  const Lookups lookups = make_lookups(operation, bags, mode, num_rows);
  const Transposed t =
      place_transpose<Ctx>(operation, lookups, transpose_shape(lookups, mode, 0), storage);
  const TransposedView& transposed = TransposedAccess::view(operation, t, Ctx::on_gpu);

  Ctx context(device, operation);
  check_entries(context, lookups);
  if (mode == Mode::mean) {
    sum_bags(context, in_bag_order(context, lookups), nullptr, {transposed.totals, nullptr});
  }
  sort_by_row(context, lookups, transposed);
  return t;
}

struct WriteCooEntry {
  TransposedView transposed;
  OutIntegers rows;
  OutIntegers bag_ids;
  OutFloats weights;

  CUEMBED_HD void operator()(std::int32_t entry) const {
    if (entry >= transposed.summary->entries) return;
    const std::uint32_t bag = transposed.bags[entry];
    rows.set(entry, transposed.rows[entry]);
    bag_ids.set(entry, bag);
    if (weights)
      weights.set(entry,
                  transposed.passes_gradient(bag) ? transposed.weight<double>(entry, bag) : 0);
  }
};

inline void check_holds_rows(Operation operation, OutIntegers rows, std::int64_t num_rows) {
  require(rows.is_64_bit || num_rows - 1 <= INT32_MAX, operation,
          "rows is int32, which cannot name every one of ", num_rows, " rows");
}

template <class Device>
void run_to_coo(const Device& device, const Transposed& t, OutIntegers rows, OutIntegers bag_ids,
                OutFloats weights) {
  using Ctx = Context<Device>;
  constexpr Operation operation = Operation::to_coo;
  const TransposedView& transposed = TransposedAccess::view(operation, t, Ctx::on_gpu);
  require((rows && bag_ids) || transposed.nnz == 0, operation, "rows or bag_ids is null");
  check_holds_rows(operation, rows, t.num_rows());
  Ctx context(device, operation);
  for_each(context, transposed.nnz, WriteCooEntry{transposed, rows, bag_ids, weights});
}

}  // namespace cuembed::detail

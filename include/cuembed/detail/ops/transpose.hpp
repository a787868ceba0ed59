// Orders a batch: by bag for forward, and by table row for backward.
//
// A set's transpose is that of one table, made of all its tables laid end to end.
#pragma once

#include "cuembed/detail/engine/sinks.hpp"
#include "cuembed/detail/ops/backends.hpp"
#include "cuembed/detail/ops/declarations.hpp"

#if !defined(CUEMBED_PRECOMPILED)
#include "cuembed/detail/ops/dynamic/resolve.hpp"
#endif

namespace cuembed::detail {

/// Returns bags whose entries can be walked one bag after another.
template <class Ctx>
Lookups in_bag_order(Ctx& context, const Lookups& lookups) {
  return lookups.layout == Layout::coo ? group_by_bag(context, lookups) : lookups;
}

/// Any id is good for a dynamic table.
template <class Ctx>
void check_lone_batch(Ctx& context, const TableLookups& lookups) {
  if constexpr (!Ctx::on_gpu) {
    if (lookups.tables.lone_table.dynamic != nullptr) return check_bags(context, lookups.all);
  }
  check_entries(context, lookups.all);
}

/// The batch with rows for indices, which it already has unless a table is dynamic.
template <class Traits, class Ctx>
Batches with_rows_for_ids([[maybe_unused]] Ctx& context, [[maybe_unused]] const Tables& tables,
                          const Batches& batches, [[maybe_unused]] bool admits = false) {
  if constexpr (Traits::may_be_dynamic) {
    if (tables.dynamic) return resolve_ids(context, tables, batches, admits);
  }
  return batches;
}

/// Checks what the kernels will not, and puts the batch in bag order. On the GPU, a set's pooling
/// checks the offsets before it reads an index, so `pools_next` saves a launch.
template <class Traits, class Ctx>
TableLookups checked_in_bag_order(Ctx& context, TableLookups lookups,
                                  [[maybe_unused]] bool pools_next = false) {
  const bool is_set = lookups.tables.is_set();
  if constexpr (Traits::may_be_set) {
    if (is_set && !(Ctx::on_gpu && pools_next)) check_bags(context, lookups.all);
  }
  if (!is_set) check_lone_batch(context, lookups);
  if constexpr (Traits::may_be_coo) lookups.all = in_bag_order(context, lookups.all);
  if constexpr (!Ctx::on_gpu) {
    for (int f = 0; is_set && f < lookups.tables.feature_count; ++f) {
      if (lookups.takes(f) && lookups.table_of(f).dynamic == nullptr)
        check_indices(context, lookups.of(f));
    }
  }
  return lookups;
}

/// For a call that takes the bags in any order, unless it has to add up the weights of means.
template <class Traits, class Ctx>
TableLookups checked(Ctx& context, const TableLookups& lookups, bool has_means) {
  if (has_means || lookups.tables.is_set()) return checked_in_bag_order<Traits>(context, lookups);
  check_lone_batch(context, lookups);
  return lookups;
}

/// For each bag, stores the total of its weights and, if asked, the weighted sum of `values`.
template <class Ctx>
void sum_bags(Ctx& context, const Lookups& ordered, const double* values, StoreBagTotals sink) {
  if (ordered.nnz == 0) return;
  gather_reduce(context, ordered, PositionValues(values), SumAndTotal<double>{}, sink);
}

template <class Report>
struct WriteKey {
  TableLookups lookups;
  Report report;
  OutIntegers keys;

  CUEMBED_HD void operator()(std::int32_t position) const {
    const Entry entry = lookups.entry(position, report);
    keys.set(position, entry.row < 0 ? entry.row : entry.table.first_row + entry.row);
  }
};

/// Backward divides every bag of a set by its total, so the bags that are no means get a 1. Their
/// weighted sums, if there are any, become 0.
struct DivideOnlyMeans {
  TableLookups lookups;
  StoreBagTotals bags;

  CUEMBED_HD void operator()(std::int32_t bag) const {
    if (lookups.tables.features[bag / lookups.batch].mode == Mode::mean) return;
    bags.totals[bag] = 1;
    if (bags.sums != nullptr) bags.sums[bag] = 0;
  }
};

/// Each entry's row among those of all a set's tables.
template <class Ctx>
OutIntegers write_keys(Ctx& context, const Tables& tables, const TableLookups& given) {
  const OutIntegers keys = take_keys(context, given.all.nnz, tables.total_rows);
  for_each(context, given.all.nnz, WriteKey<decltype(context.report)>{given, context.report, keys});
  return keys;
}

/// Returns the batch with the sort's keys for indices, and writes the divisors of its means.
template <class Traits, class Ctx>
Lookups make_sort_keys(Ctx& context, [[maybe_unused]] const Tables& tables,
                       const TableLookups& given, const Lookups& ordered,
                       const TransposedView& transposed) {
  if constexpr (Traits::may_be_set) {
    if (tables.is_set()) {
      const OutIntegers keys = write_keys(context, tables, given);
      if (transposed.totals != nullptr) {
        sum_bags(context, given.with_keys(ordered, keys, tables.total_rows), nullptr,
                 {transposed.totals, nullptr});
        for_each(context, given.all.batch, DivideOnlyMeans{given, {transposed.totals, nullptr}});
      }
      return given.with_keys(given.all, keys, tables.total_rows);
    }
  }
  // A lone table's indices are its keys.
  if (transposed.totals != nullptr)
    sum_bags(context, ordered, nullptr, {transposed.totals, nullptr});
  return given.all;
}

/// Under concat the sort never sees a set's offsets, so this marks the transpose if one is bad.
struct MarkBadOffset {
  Lookups lookups;
  std::int32_t* faulty;

  CUEMBED_HD void operator()(std::int32_t i) const {
    if (lookups.offset_fault(i).kind != FaultKind::none) *faulty = 1;
  }
};

struct FindTableStart {
  TransposedView transposed;
  const TableInfo* tables;
  int table_count;

  CUEMBED_HD void operator()(std::int32_t table) const {
    const std::int32_t entries = transposed.summary->entries;
    std::int32_t entry = entries;
    if (table < table_count) {
      const std::int64_t first_row = tables[table].first_row;
      entry = static_cast<std::int32_t>(last_where(std::int64_t{entries} + 1, [&](std::int64_t i) {
        return transposed.rows[i - 1] < first_row;
      }));
    }
    const std::uint32_t rows =
        entry < entries ? transposed.run_of(entry) : transposed.summary->distinct_rows;
    transposed.table_starts[table] = {entry, static_cast<std::int32_t>(rows)};
  }
};

/// Adds what a set's transpose has beyond a lone table's, once its keys are sorted.
template <class Traits, class Ctx>
void finish_transpose([[maybe_unused]] Ctx& context, [[maybe_unused]] const Tables& tables,
                      [[maybe_unused]] const TableLookups& given,
                      [[maybe_unused]] const TransposedView& transposed) {
  if constexpr (Traits::may_be_set) {
    if (!tables.is_set()) return;
    if (given.is_concat && given.all.layout == Layout::csr) {
      for_each(context, std::int64_t{given.all.batch} + 1,
               MarkBadOffset{given.all, &transposed.summary->faulty});
    }
    for_each(context, tables.table_count() + 1,
             FindTableStart{transposed, tables.view.tables, tables.table_count()});
  }
}

template <class Traits, class Ctx>
void sort_keys(Ctx& context, const Tables& tables, const TableLookups& given, const Lookups& keys,
               const TransposedView& transposed) {
  sort_by_row(context, keys, transposed);
  finish_transpose<Traits>(context, tables, given, transposed);
}

template <class Ctx>
bool is_sorted_by_table([[maybe_unused]] const Ctx& context, [[maybe_unused]] const Tables& tables,
                        [[maybe_unused]] const TableLookups& given) {
  if constexpr (Ctx::on_gpu) return sorts_by_table(context, tables, given);
  return false;
}

/// Fills all of a transpose but its winners. `ordered` is the batch in bag order, if it has means.
template <class Traits, class Ctx>
void transpose_batch(Ctx& context, const Tables& tables, const TableLookups& given,
                     const Lookups& ordered, const TransposedView& transposed) {
  if constexpr (Ctx::on_gpu) {
    if (sorts_by_table(context, tables, given)) {
      const std::size_t lasting = context.mark();
      if (transposed.totals != nullptr)
        make_sort_keys<Traits>(context, tables, given, ordered, transposed);
      context.rewind(lasting);
      return sort_by_table(context, tables, given, transposed);
    }
  }
  sort_keys<Traits>(context, tables, given,
                    make_sort_keys<Traits>(context, tables, given, ordered, transposed),
                    transposed);
}

inline void check_trainable(Operation operation, const Tables& tables) {
  require(!tables.has_quantized, operation, "a quantized table has no gradient");
}

template <class Traits, class Device>
Transposed run_transpose(const Device& device, const Tables& tables, const Bags& bags,
                         Buffer storage) {
  using Ctx = Context<Device>;
  constexpr Operation operation = Operation::transpose;
  check_device(operation, tables, Ctx::on_gpu);
  check_trainable(operation, tables);
  require(tables.mode() != Mode::max, operation,
          "the transpose of mode max holds the winners, so only forward can make it");
  const TableLookups lookups = make_lookups(operation, tables, bags);
  if (tables.is_set()) check_apart(operation, region("storage", storage), tables);
  const Transposed t = make_transposed(operation, tables, lookups, storage, Ctx::on_gpu);
  const TransposedView& view = TransposedAccess::view(operation, t, Ctx::on_gpu);

  Ctx context(device, operation);
  TableLookups ordered = lookups;
  // That sort checks everything itself.
  if (view.totals != nullptr || !is_sorted_by_table(context, tables, lookups)) {
    ordered = checked<Traits>(context, lookups, view.totals != nullptr);
  }
  const Batches rows = with_rows_for_ids<Traits>(context, tables, {lookups, ordered});
  transpose_batch<Traits>(context, tables, rows.given, rows.ordered.all, view);
  if constexpr (Traits::may_be_dynamic) {
    if (tables.dynamic) stamp_transpose(context, tables, view, nullptr);
  }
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
    if (!weights) return;
    weights.set(entry, transposed.passes_gradient(bag) ? transposed.weight<double>(entry, bag) : 0);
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
  require(transposed.stamps == nullptr, operation,
          "a dynamic table's rows have no numbers to list");
  require((rows && bag_ids) || transposed.nnz == 0, operation, "rows or bag_ids is null");
  check_holds_rows(operation, rows, t.num_rows());
  check_dtype(operation, "weights", weights.dtype);
  Ctx context(device, operation);
  for_each(context, transposed.nnz, WriteCooEntry{transposed, rows, bag_ids, weights});
}

}  // namespace cuembed::detail

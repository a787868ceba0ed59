// A set's transpose is that of one table, made of all its tables laid end to end.
#pragma once

#include "cuembed/detail/ops/transpose.hpp"
#include "cuembed/detail/tables/set/lookups.hpp"

namespace cuembed::detail {

/// A key that the sort finds bad too, which marks the transpose.
inline constexpr std::int64_t bad_key = -2;

template <class Report>
struct WriteKey {
  SetLookups lookups;
  Report report;
  OutIntegers keys;

  CUEMBED_HD void operator()(std::int32_t position) const { keys.set(position, key(position)); }

  CUEMBED_HD std::int64_t key(std::int32_t position) const {
    const std::int64_t index = lookups.all.indices[position];
    if (!lookups.all.covers(position) || lookups.all.is_padding(index)) return -1;
    const int feature = lookups.feature_of(position);
    const TableInfo table = lookups.table_of(feature);
    if (index >= 0 && index < table.matrix.rows) return table.first_row + index;
    report(Fault{FaultKind::index, index, position, table.matrix.rows, feature});
    return bad_key;
  }
};

/// For concat, whose sort never sees the offsets.
struct MarkBadOffset {
  Lookups lookups;
  std::int32_t* faulty;

  CUEMBED_HD void operator()(std::int32_t i) const {
    if (lookups.offset_fault(i).kind != FaultKind::none) *faulty = 1;
  }
};

struct DivideOnlyMeans {
  SetLookups lookups;
  double* totals;

  CUEMBED_HD void operator()(std::int32_t bag) const {
    if (lookups.set.features[bag / lookups.batch].mode != Mode::mean) totals[bag] = 1;
  }
};

struct FindTableStart {
  TransposedView transposed;
  SetView set;
  int table_count;

  CUEMBED_HD void operator()(std::int32_t table) const {
    const std::int32_t entries = transposed.summary->entries;
    std::int32_t entry = entries;
    if (table < table_count) {
      const std::int64_t first_row = set.tables[table].first_row;
      entry = static_cast<std::int32_t>(last_where(std::int64_t{entries} + 1, [&](std::int64_t i) {
        return transposed.rows[i - 1] < first_row;
      }));
    }
    const std::uint32_t rows =
        entry < entries ? transposed.run_of(entry) : transposed.summary->distinct_rows;
    transposed.table_starts[table] = {entry, static_cast<std::int32_t>(rows)};
  }
};

/// Checks the batch as far as the kernels do not, and puts it in bag order.
template <class Ctx>
SetLookups checked_in_bag_order(Ctx& context, SetLookups lookups) {
  check_bags(context, lookups.all);
  lookups.all = in_bag_order(context, lookups.all);
  if constexpr (!Ctx::on_gpu) {
    for (int f = 0; f < lookups.set.feature_count; ++f) check_indices(context, lookups.of(f));
  }
  return lookups;
}

template <class Ctx>
Transposed place_set_transpose(Operation operation, const SetFacts& set, const SetLookups& lookups,
                               Buffer storage) {
  check_apart(operation, region("storage", storage), set);
  check_apart(operation, region("storage", storage), lookups.all);
  return place_transpose<Ctx>(operation, lookups.with_keys(lookups.all, nullptr, set.total_rows),
                              transpose_shape(set, lookups), storage);
}

template <class Ctx>
void sort_set(Ctx& context, const SetFacts& set, const SetLookups& given, const Lookups& ordered,
              const TransposedView& transposed) {
  const Lookups& all = given.all;
  const OutIntegers keys = take_keys(context, all.nnz, set.total_rows);
  for_each(context, all.nnz, WriteKey<decltype(context.report)>{given, context.report, keys});
  if (transposed.totals != nullptr) {
    sum_bags(context, given.with_keys(ordered, keys, set.total_rows), nullptr,
             {transposed.totals, nullptr});
    for_each(context, all.batch, DivideOnlyMeans{given, transposed.totals});
  }
  sort_by_row(context, given.with_keys(all, keys, set.total_rows), transposed);
  if (given.is_concat && all.layout == Layout::csr) {
    for_each(context, std::int64_t{all.batch} + 1, MarkBadOffset{all, &transposed.summary->faulty});
  }
  for_each(context, set.table_count() + 1, FindTableStart{transposed, set.view, set.table_count()});
}

template <class Device>
void run_place_set(const Device& device, SetLayout& layout, Buffer storage) {
  constexpr Operation operation = Operation::table_set;
  SetFacts& set = SetAccess::of(layout);
  Arena arena(storage.data);
  set.view = lay_out_set(arena, set.tables.size(), set.features.size());
  set.on_gpu = Context<Device>::on_gpu;
  require(storage.data != nullptr && storage.bytes >= arena.bytes_needed(), operation,
          "storage has ", storage.bytes, " bytes, but the set needs ", arena.bytes_needed());
  SetAccess::on(operation, layout, set.on_gpu);
  check_apart(operation, region("storage", storage), set);
  for (int i = 0; i < set.table_count() && !set.is_quantized; ++i) {
    check_table(operation, join_text("table ", i).c_str(), set.tables[i].matrix, set.on_gpu);
  }
  Context<Device> context(device, operation);
  upload(context, set.tables, set.view.tables);
  upload(context, set.features, set.view.features);
}

template <class Device>
Transposed run_set_transpose(const Device& device, const SetLayout& layout, const Bags& bags,
                             Buffer storage) {
  using Ctx = Context<Device>;
  constexpr Operation operation = Operation::transpose;
  const SetFacts& set = SetAccess::on(operation, layout, Ctx::on_gpu);
  check_needs_no_winners(set.has(Mode::max));
  const SetLookups lookups = make_set_lookups(operation, set, bags);
  const Transposed t = place_set_transpose<Ctx>(operation, set, lookups, storage);

  Ctx context(device, operation);
  sort_set(context, set, lookups, checked_in_bag_order(context, lookups).all,
           TransposedAccess::view(operation, t, Ctx::on_gpu));
  return t;
}

}  // namespace cuembed::detail

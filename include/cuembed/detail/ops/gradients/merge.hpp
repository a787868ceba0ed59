// Transposes that are made from others. One of several lets the gradients of several lookups take
// one pass, and one for scattered rows lets a gradient be read where it lies.
#pragma once

#include <vector>

#include "cuembed/detail/ops/transpose.hpp"
#include "cuembed/detail/tables/dynamic/transposes.hpp"
#include "cuembed/detail/tables/merged_batch.hpp"
#include "cuembed/detail/tables/scattered_rows.hpp"

namespace cuembed::detail {

/// Lists one transpose's entries among those of the merged batch.
struct WriteMergedEntry {
  TransposedView from;
  MergedEntries to;
  double* totals;
  std::int32_t first_entry;
  /// The rows of this lookup's output, of the outputs before it, and of all.
  std::uint32_t rows, rows_before, all_rows;

  CUEMBED_HD void operator()(std::int32_t entry) const {
    const std::int32_t position = first_entry + entry;
    const bool exists = entry < from.summary->entries;
    const std::uint32_t bag = exists ? from.bags[entry] : 0;
    const std::uint32_t merged_bag = exists ? bag / rows * all_rows + rows_before + bag % rows : 0;
    to.keys.set(position, exists ? std::int64_t{from.rows[entry]} : absent_row);
    to.bag_ids[position] = static_cast<std::int32_t>(merged_bag);
    if (to.weights) to.weights.set(position, exists ? weight(entry) : 0);
    // All of a bag's entries write the same number.
    if (exists && totals != nullptr)
      totals[merged_bag] = from.totals != nullptr ? from.totals[bag] : 1;
  }

 private:
  /// It is rounded as backward would round it.
  CUEMBED_HD double weight(std::int32_t entry) const {
    if (to.weights.dtype == DType::float64) return from.scaled_weight<double>(entry);
    return from.scaled_weight<float>(entry);
  }
};

struct InheritFaultyMark {
  const TransposeSummary* from;
  TransposeSummary* to;

  CUEMBED_HD void operator()(std::int32_t /*i*/) const { to->faulty |= from->faulty; }
};

template <class Device>
Transposed run_merge(const Device& device, const Tables& tables, const std::vector<Transposed>& all,
                     const MergedBatch& merged, Buffer storage) {
  using Ctx = Context<Device>;
  constexpr Operation operation = Operation::transpose;
  check_device(operation, tables, Ctx::on_gpu);
  const auto view_of = [&](const Transposed& t) {
    return TransposedAccess::view(operation, t, Ctx::on_gpu);
  };
  const Transposed result =
      TransposedAccess::make(operation, merged.lookups, merged.shape, storage, Ctx::on_gpu);
  const TransposedView view = view_of(result);

  Ctx context(device, operation);
  if (view.stamps != nullptr) {
    for (const Transposed& t : all) follow_rows(context, tables, t);
    for_each(context, tables.table_count(),
             RenewStamp{view_of(all[0]).stamps, view.stamps, tables.view, true});
  }
  const MergedEntries entries = merged.take(context, tables);
  WriteMergedEntry write{
      {}, entries, view.totals, 0, 0, 0, static_cast<std::uint32_t>(merged.shape.output_rows)};
  for (const Transposed& t : all) {
    write.from = view_of(t);
    write.rows = static_cast<std::uint32_t>(t.output_rows());
    for_each(context, t.nnz(), write);
    write.first_entry += write.from.nnz;
    write.rows_before += write.rows;
  }
  Lookups lookups = merged.lookups.with_indices(entries.keys);
  lookups.offsets_or_ids = entries.bag_ids;
  lookups.weights = {entries.weights.data, entries.weights.dtype};
  sort_keys<AnyTraits>(context, tables, {lookups, tables.view, lookups.batch, false}, lookups,
                       view);
  for (const Transposed& t : all)
    for_each(context, 1, InheritFaultyMark{t.summary(), view.summary});
  return result;
}

struct WriteScatteredRow {
  TransposedView from;
  ScatteredRows::Storage to;
  int piece_count;
  std::int32_t step;

  CUEMBED_HD void operator()(std::int32_t entry) const {
    if (entry >= from.summary->entries) return;
    const auto position = static_cast<std::int32_t>(from.bags[entry]);
    const ScatteredRows::Piece piece = to.pieces[last_where(
        piece_count, [&](int i) { return to.pieces[i].first_position <= position; })];
    to.bags[entry] = piece.first_row + (position - piece.first_position) * step;
  }
};

template <class Device>
Transposed run_scatter(const Device& device, const Transposed& t, const ScatteredRows& rows,
                       Buffer storage) {
  using Ctx = Context<Device>;
  constexpr Operation operation = Operation::step;
  const TransposedView& from = TransposedAccess::view(operation, t, Ctx::on_gpu);
  require(t.mode() == Mode::concat && t.output_rows() == rows.spanning.rows, operation,
          "the gradient's pieces are not the rows of a lookup of mode concat");
  Arena arena(storage.data);
  const ScatteredRows::Storage to = rows.lay_out(arena, t.nnz());
  check_storage(operation, storage, arena, "the gradient's rows");

  Ctx context(device, operation);
  upload(context, rows.pieces, to.pieces);
  for_each(context, t.nnz(),
           WriteScatteredRow{from, to, static_cast<int>(rows.pieces.size()), rows.step});
  return TransposedAccess::with_bags(t, to.bags);
}

}  // namespace cuembed::detail

// The step that turns a batch's ids into the rows that the engines read or write. A plain table's
// ids are its rows already. Each other way to resolve them is a pass that starts here.
#pragma once

#include "cuembed/detail/ops/backends.hpp"
#include "cuembed/detail/ops/declarations.hpp"
#include "cuembed/detail/tables/cache/lookups.hpp"
#include "cuembed/detail/tables/cache/updates.hpp"

namespace cuembed::detail {

/// Finds the rows in the caches and gives slots to the missing ones, but moves nothing yet.
template <class Ctx>
CachePass plan_moves(Ctx& context, const Tables& tables, const TableLookups& lookups,
                     Purpose purpose) {
  const CachePass pass = take_cache_pass(context, tables, lookups, purpose);
  for_each(context, tables.table_count(), BeginPass{pass});
  run_list(context, {lookups.all.nnz}, Mapping::thread_per_item,
           FindRows<decltype(context.report)>{pass, context.report});
  run_list(context, pass.asked.size(), Mapping::thread_per_item, AdmitRows{pass});
  return pass;
}

/// For a call that reads rows. `ordered` is `given`, or the same batch in bag order. Returns it
/// with indices and tables that the engines can read as they would plain ones.
template <class Traits, class Ctx>
TableLookups resolve_lookups([[maybe_unused]] Ctx& context, [[maybe_unused]] const Tables& tables,
                             [[maybe_unused]] const TableLookups& given, TableLookups ordered,
                             [[maybe_unused]] Purpose purpose) {
  if constexpr (Traits::may_be_cached) {
    if (tables.caches.empty()) return ordered;
    const CachePass pass = plan_moves(context, tables, given, purpose);
    run_list(context, pass.moves.size(), Mapping::warp_per_item, MoveRows{pass.moves.items});
    run_list(context, pass.missing.size(), Mapping::thread_per_item,
             FindNewRows<decltype(context.report)>{pass, context.report});
    ordered = ordered.with_rows(pass.ids);
    ordered.is_resolved = true;
    if (!tables.is_set()) {
      ordered.tables.lone_table.matrix = tables.caches[0]->view.combined;
      ordered.all.num_rows = ordered.tables.lone_table.matrix.rows;
    }
  }
  return ordered;
}

/// For an update. Replaces the transpose's rows by their targets, which `UpdateRows` describes.
/// Returns `Targets::has_misses`, or null if no table has a cache.
template <class Ctx>
const std::uint32_t* resolve_targets(Ctx& context, const Tables& tables,
                                     TransposedView& transposed) {
  if (tables.caches.empty()) return nullptr;
  const Targets targets = take_targets(context, transposed.nnz);
  for_each(context, 1, SetValue<std::uint32_t>{targets.has_misses, 0});
  run_list(context, {transposed.nnz}, Mapping::thread_per_item,
           FindTargets{transposed, tables.view, tables.table_count(), targets});
  transposed.rows = targets.of_entries;
  return targets.has_misses;
}

}  // namespace cuembed::detail

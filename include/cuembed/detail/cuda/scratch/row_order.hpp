// When the weights' gradient takes its entries in the order of their rows, and the scratch for
// that.
#pragma once

#include "cuembed/detail/cuda/scratch/engines.hpp"
#include "cuembed/detail/engine/transposed.hpp"
#include "cuembed/detail/tables/tables.hpp"

namespace cuembed::detail::cuda {

/// In that order a row comes from memory once, however many bags name it. It pays if the entries
/// are so many that rows must repeat, and the cache holds the output gradient but not the table.
/// A cached table's indices are not its rows, so it is left out.
inline bool repays_row_order(const Tuning& tuning, const Tables& tables, const Lookups& lookups) {
  if (tables.is_set() || !tables.caches.empty()) return false;
  const InMatrix table = tables.tables[0].matrix;
  const RowOrderTuning& least = tuning.row_order;
  const double row_bytes = static_cast<double>(table.width) * size_of(table.dtype);
  return row_bytes >= least.row_bytes && lookups.nnz > table.rows / 2 &&
         row_bytes * static_cast<double>(table.rows) >= 1e6 * least.table_megabytes &&
         row_bytes * lookups.nnz >= 1e6 * least.read_megabytes &&
         row_bytes * lookups.batch <= tuning.cached_bytes;
}

/// Makes each entry a bag of its own, so that a transpose's bags are the entries' positions.
inline Lookups one_bag_each(Lookups lookups) {
  lookups.layout = Layout::fixed;
  lookups.weights = {};
  lookups.batch = lookups.nnz;
  lookups.hotness = 1;
  return lookups;
}

inline void count_row_order(Arena& arena, const Lookups& lookups) {
  const Lookups entries = one_bag_each(lookups);
  lay_out_transposed(arena, entries, {});
  count_sort_by_row(arena, entries, Mode::sum);
}

}  // namespace cuembed::detail::cuda

// The pass before an update of cached tables, which finds each run's target: its slot, or else its
// row in the table. An update admits no row, so one that is not cached is changed where it lies.
#pragma once

#include "cuembed/detail/engine/transposed.hpp"
#include "cuembed/detail/tables/cache/lists.hpp"
#include "cuembed/detail/tables/tables.hpp"

namespace cuembed::detail {

struct Targets {
  std::uint32_t* of_entries;
  /// Not 0 if a row is in no cache.
  std::uint32_t* has_misses;
};

template <class Memory>
Targets take_targets(Memory& memory, std::int64_t nnz) {
  return {memory.template take<std::uint32_t>(nnz), memory.template take<std::uint32_t>(1)};
}

/// Runs for each entry. Only the last of a run gets its target, since the engines read no other's.
struct FindTargets {
  TransposedView transposed;
  TablesView tables;
  int table_count;
  Targets targets;

  CUEMBED_HD void operator()(std::int64_t i, ThreadGroup /*group*/, CacheCounts& counts) const {
    const auto entry = static_cast<std::int32_t>(i);
    if (entry >= transposed.summary->entries) return;
    targets.of_entries[entry] = transposed.ends_run(entry) ? target(entry, counts) : 0;
  }

 private:
  CUEMBED_HD std::uint32_t target(std::int32_t entry, CacheCounts& counts) const {
    const auto has_begun = [&](int t) {
      return transposed.table_starts[t].entries_before <= entry;
    };
    const TableInfo table = tables.table(last_where(table_count, has_begun));
    if (table.cache == nullptr) return transposed.rows[entry];
    const CacheView& cache = *table.cache;
    const auto first_row = static_cast<std::uint32_t>(table.first_row);
    const std::uint32_t slot = cache.find(transposed.rows[entry] - first_row);
    if (slot != no_row) {
      cache.slots[slot].mark.word |= SlotMark::dirty_bit;
      return first_row + slot;
    }
    store_relaxed(*targets.has_misses, 1);
    counts.add<Counted::written_back>(cache);
    return transposed.rows[entry] + cache.slot_count();
  }
};

}  // namespace cuembed::detail

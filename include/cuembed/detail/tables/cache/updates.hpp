// The pass before an update of cached tables, a job of tables/cache/lists.hpp. An update admits no
// row: one that is not in the cache is changed where it lies.
#pragma once

#include "cuembed/detail/engine/transposed.hpp"
#include "cuembed/detail/tables/cache/lists.hpp"
#include "cuembed/detail/tables/set/layout.hpp"

namespace cuembed::detail {

struct Places {
  std::uint32_t* of_entries;
  /// Not 0 if a row is in no cache.
  std::uint32_t* spills;
};

template <class Memory>
Places take_places(Memory& memory, std::int64_t nnz) {
  return {memory.template take<std::uint32_t>(nnz), memory.template take<std::uint32_t>(1)};
}

/// For each entry. Only the last of a run gets its place, since the engines read no other's.
struct PlaceRuns {
  TransposedView transposed;
  SetView set;
  int table_count;
  int only;
  Places places;

  CUEMBED_HD void operator()(std::int64_t i, Team /*team*/, Tally& tally) const {
    const auto entry = static_cast<std::int32_t>(i);
    if (entry >= transposed.summary->entries) return;
    places.of_entries[entry] = transposed.ends_run(entry) ? place(entry, tally) : 0;
  }

 private:
  CUEMBED_HD std::uint32_t place(std::int32_t entry, Tally& tally) const {
    const bool is_set = transposed.table_starts != nullptr;
    const auto has_begun = [&](int t) {
      return transposed.table_starts[t].entries_before <= entry;
    };
    const TableInfo table = set.table(is_set ? last_where(table_count, has_begun) : only);
    if (table.cache == nullptr) return transposed.rows[entry];
    const CacheView& cache = *table.cache;
    const auto first_row = static_cast<std::uint32_t>(is_set ? table.first_row : 0);
    const std::uint32_t slot = cache.find(transposed.rows[entry] - first_row);
    if (slot != no_row) {
      cache.slots[slot].mark.word |= SlotMark::dirty_bit;
      return first_row + slot;
    }
    store_relaxed(*places.spills, 1);
    tally.add<Counted::written_back>(cache);
    return transposed.rows[entry] + cache.slot_count();
  }
};

}  // namespace cuembed::detail

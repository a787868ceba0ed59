// A dynamic table as kernels see it: a matrix of rows, and the map that leads to them.
//
// A row keeps its number for as long as its id stays. A new id gets the row that was freed last or,
// if none is free, the first that was never used.
#pragma once

#include <cstdint>

#include "cuembed/detail/tables/dynamic/usage.hpp"
#include "cuembed/detail/tables/initial_rows.hpp"
#include "cuembed/detail/tables/state.hpp"

namespace cuembed::detail {

struct alignas(16) RowRecord {
  std::uint64_t id;
  /// The table's `turnover` when an id last lost this row.
  std::uint32_t vacated;
  /// This is not about the row: the records also hold the stack of free rows, one entry each.
  std::uint32_t free_row;
};

/// What a checkpoint keeps of a table, apart from its arrays.
struct TableHistory {
  TableClock clock;
  /// Where the next sample for eviction starts.
  std::uint32_t hand = 0;
  std::uint64_t admitted = 0;
  std::uint64_t evicted = 0;
  std::uint64_t removed = 0;
  std::uint64_t rejected = 0;
};

struct DynamicCounters {
  TableHistory history;
  /// The rows from `end` on were never used. Of those before it, `free` are on the stack.
  std::uint32_t end = 0;
  std::uint32_t free = 0;
  /// It counts the calls that have taken rows away, so that an older transpose can be told.
  std::uint32_t turnover = 0;
  /// The turnover at which a load replaced all the rows.
  std::uint32_t loaded_at = 0;
  /// The entries of all the calls that might have admitted ids, modulo 2^32.
  std::uint32_t entries_seen = 0;

  CUEMBED_HD std::uint32_t size() const { return end - free; }
};

/// What a table tells the host after each call that might admit ids. It is one word, so the host
/// can read it at any time without a wait.
struct Demand {
  std::uint32_t entries_seen;
  /// The table's size or, if the call found no room, the size that it needed.
  std::uint32_t rows;

  CUEMBED_HD static Demand from(std::uint64_t word) {
    return {static_cast<std::uint32_t>(word >> 32), static_cast<std::uint32_t>(word)};
  }
  CUEMBED_HD std::uint64_t word() const { return std::uint64_t{entries_seen} << 32 | rows; }
};

/// One optimizer's state for a dynamic table. A row's planes lie side by side, so that the state
/// can grow at its end as the rows do.
struct GrowingState {
  static constexpr int most_planes = 8;

  /// The optimizer's step count, whose address identifies it.
  const void* owner = nullptr;
  StateView view;
  StateShape shape;
  float initial_planes[most_planes] = {};
  float initial_row_state = 0;

  template <class Team>
  CUEMBED_HD void reset(std::int64_t row, std::int64_t width, const Team& team) const {
    for (int plane = 0; plane < shape.planes; ++plane) {
      float* const own = view.plane(plane) + row * view.row_floats;
      const float value = initial_planes[plane];
      for (std::int64_t i = team.member(); i < width; i += team.size()) own[i] = value;
    }
    if (shape.has_row_state && team.member() == 0) view.rows[row] = initial_row_state;
  }
};

struct DynamicView {
  IdMap map;
  /// Its `rows` is the capacity. A map for rows that lie elsewhere has a width of 0.
  OutMatrix rows;
  RowRecord* records = nullptr;
  /// A `RowUsage` for each row. It is null without `max_rows`, as nothing is evicted then.
  std::uint64_t* usage = nullptr;
  AdmissionCounts admission;
  DynamicCounters* counters = nullptr;
  /// A `Demand`, in memory that the host can read.
  std::uint64_t* demand = nullptr;
  const GrowingState* states = nullptr;
  int state_count = 0;
  Evict evict = Evict::lru;
  /// See `EvictionSample`.
  std::uint32_t sample_step = 1;
  InitialRows initial;

  CUEMBED_HD bool evicts() const { return usage != nullptr; }
  CUEMBED_HD TableClock clock() const { return counters->history.clock; }

  CUEMBED_HD StateView state_of(const void* optimizer) const {
    for (int i = 0; i < state_count; ++i) {
      if (states[i].owner == optimizer) return states[i].view;
    }
    return {};
  }

  /// Replaces a row's usage by `change(usage)`, in a table that evicts.
  template <class Change>
  CUEMBED_HD void change_usage(std::int64_t row, const Change& change) const {
    const std::uint64_t held = load_relaxed(usage[row]);
    const std::uint64_t changed = change(RowUsage::from(held)).word();
    if (changed != held) store_relaxed(usage[row], changed);
  }

  /// Counts a use, and pins the row for this period.
  CUEMBED_HD void note_use(std::int64_t row) const {
    change_usage(row, [now = clock()](RowUsage own) { return own.named(now); });
  }

  /// Takes a row from its id, as number `rank` of those that this call frees. The caller then
  /// raises `turnover` by one, and `free` by their count.
  CUEMBED_HD void vacate(std::uint32_t row, std::uint32_t rank) const {
    map.erase(records[row].id, row);
    records[row].vacated = counters->turnover + 1;
    records[counters->free + rank].free_row = row;
    if (evicts()) usage[row] = 0;
  }

  template <class Math, class Team>
  CUEMBED_HD void start_row(std::int64_t row, std::uint64_t id, const Team& team) const {
    with_dtype(rows.dtype, [&](auto type) {
      initial.write<Math>(id, rows.as<typename decltype(type)::type>().row(row),
                          static_cast<int>(rows.width), team);
    });
    for (int i = 0; i < state_count; ++i) states[i].reset(row, rows.width, team);
  }
};

}  // namespace cuembed::detail

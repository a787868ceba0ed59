// Keeps a transpose in step with its dynamic tables, which may lose rows or grow before it is used.
//
// The transpose holds a `TableStamp` for each table. A row that was vacated after that stamp now
// belongs to another id, or to none.
#pragma once

#include "cuembed/detail/engine/programs.hpp"
#include "cuembed/detail/tables/tables.hpp"

namespace cuembed::detail {

struct StampTranspose {
  TransposedView transposed;
  TablesView tables;
  /// Null for a lookup that only finds. Otherwise it is not 0 if admission ran out of room.
  const std::uint32_t* is_full;

  CUEMBED_HD void operator()(std::int32_t t) const {
    if (t == 0 && is_full != nullptr && *is_full != 0) transposed.summary->faulty = 1;
    const TableInfo table = tables.table(t);
    TableStamp stamp{table.dynamic, static_cast<std::uint32_t>(table.first_row), 0, 0,
                     !table.is_frozen};
    if (table.dynamic != nullptr) {
      stamp.turnover = table.dynamic->counters->turnover;
      stamp.pinned_in = table.dynamic->clock().period - (is_full != nullptr ? 0 : 1);
    }
    transposed.stamps[t] = stamp;
  }
};

/// The table of a transpose's entry.
CUEMBED_HD int table_of_entry(const TransposedView& transposed, int table_count,
                              std::int32_t entry) {
  return last_where(table_count,
                    [&](int t) { return transposed.table_starts[t].entries_before <= entry; });
}

/// A set's transpose numbers the rows of all its tables in turn, so when one has grown, the rows of
/// the later ones get new numbers. `RenewStamp` follows.
struct RenumberRow {
  TransposedView transposed;
  TablesView tables;
  int table_count;

  CUEMBED_HD void operator()(std::int32_t entry) const {
    if (entry >= transposed.summary->entries) return;
    const int t = table_of_entry(transposed, table_count, entry);
    transposed.rows[entry] +=
        static_cast<std::uint32_t>(tables.table(t).first_row) - transposed.stamps[t].first_row;
  }
};

struct RenewStamp {
  const TableStamp* from;
  TableStamp* to;
  TablesView tables;
  /// Whether `CheckRows` has just seen all the rows that `to` stands for.
  bool is_checked;

  CUEMBED_HD void operator()(std::int32_t t) const {
    TableStamp stamp = from[t];
    stamp.first_row = static_cast<std::uint32_t>(tables.table(t).first_row);
    if (is_checked && stamp.table != nullptr) stamp.turnover = stamp.table->counters->turnover;
    to[t] = stamp;
  }
};

/// Marks the transpose as faulty if it names a row that has been vacated. A second run, with
/// `pins`, pins its rows unless it is faulty: an update that is refused must not count as their
/// use. A table that the update leaves out is not pinned, since nothing would unpin it afterwards.
struct CheckRows {
  static constexpr int entries_each = 8;

  TransposedView transposed;
  TablesView tables;
  int table_count;
  bool pins;

  CUEMBED_HD std::int64_t size() const {
    return ceil_div<std::int64_t>(transposed.nnz, entries_each);
  }

  CUEMBED_CALLS_EITHER_SIDE
  template <class Grid>
  CUEMBED_HD void operator()(Grid& grid) const {
    grid.for_each(size(), [&](std::int64_t share) {
      auto entry = static_cast<std::int32_t>(share * entries_each);
      const std::int32_t end = entry + smaller(transposed.summary->entries - entry, +entries_each);
      while (entry < end) {
        const TableStart* const starts = transposed.table_starts;
        const int t = table_of_entry(transposed, table_count, entry);
        const std::int32_t stop =
            starts != nullptr ? smaller(starts[t + 1].entries_before, end) : end;
        if (transposed.stamps[t].table != nullptr) {
          pins ? pin(t, entry, stop) : check(grid, t, entry, stop);
        }
        entry = larger(stop, entry + 1);
      }
    });
  }

 private:
  template <class Grid>
  CUEMBED_HD void check(Grid& grid, int t, std::int32_t first, std::int32_t end) const {
    const TableStamp stamp = transposed.stamps[t];
    const DynamicView& table = *stamp.table;
    const std::uint32_t turnover = table.counters->turnover;
    // These are differences, since the turnover may wrap around.
    const auto is_since = [&](std::uint32_t then) {
      return turnover - then < turnover - stamp.turnover;
    };
    if (turnover == stamp.turnover) return;
    for (std::int32_t entry = first; entry < end; ++entry) {
      if (!transposed.ends_run(entry)) continue;
      const std::uint32_t row = transposed.rows[entry] - stamp.first_row;
      if (is_since(table.counters->loaded_at) || is_since(table.records[row].vacated)) {
        store_relaxed(transposed.summary->faulty, 1);
        return grid.report(
            {FaultKind::stale_row, 0, 0, 0, transposed.table_starts != nullptr ? t : -1});
      }
    }
  }

  CUEMBED_HD void pin(int t, std::int32_t first, std::int32_t end) const {
    const TableStamp stamp = transposed.stamps[t];
    const DynamicView& table = *stamp.table;
    const bool is_due = stamp.pins && table.evicts() && stamp.pinned_in != table.clock().period;
    if (!is_due || transposed.summary->faulty != 0 || tables.table(t).is_blank()) return;
    for (std::int32_t entry = first; entry < end; ++entry) {
      if (transposed.ends_run(entry)) table.note_use(transposed.rows[entry] - stamp.first_row);
    }
  }
};

/// Ends the period of each dynamic table, which unpins its rows. After an update that changed the
/// tables, it ends their step too.
struct AdvanceClock {
  TablesView tables;
  /// The update's, or null if there was none.
  const std::int32_t* faulty;

  CUEMBED_HD void operator()(std::int32_t t) const {
    const DynamicView* const table = tables.table(t).dynamic;
    if (table == nullptr || (faulty != nullptr ? *faulty != 0 : !table->evicts())) return;
    TableClock& clock = table->counters->history.clock;
    ++clock.period;
    if (faulty == nullptr) return;
    clock.step_start = clock.period;
    ++clock.steps;
  }
};

}  // namespace cuembed::detail

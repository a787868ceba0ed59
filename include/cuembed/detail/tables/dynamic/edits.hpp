// The programs that change or read one dynamic table outside of training.
#pragma once

#include "cuembed/detail/tables/cache/moves.hpp"
#include "cuembed/detail/tables/dynamic/distinct.hpp"

namespace cuembed::detail {

/// An array of rows of any type.
struct ByteRows {
  char* data;
  std::int64_t rows;
  std::int64_t bytes;
  std::int64_t pitch;

  static ByteRows of(InMatrix m) {
    const int size = size_of(m.dtype);
    return {static_cast<char*>(as_writable(m).data), m.rows, m.width * size, m.stride * size};
  }

  CUEMBED_HD char* row(std::int64_t i) const { return data + i * pitch; }
  /// The widest piece in which its rows can be copied.
  CUEMBED_HD std::int64_t unit() const {
    const auto bits =
        static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(data)) | bytes | pitch | 16;
    return bits & -bits;
  }
};

template <class Team>
CUEMBED_HD void copy_row(const ByteRows& to, std::int64_t to_row, const ByteRows& from,
                         std::int64_t from_row, const Team& team) {
  copy_bytes(to.row(to_row), from.row(from_row), to.bytes, smaller(to.unit(), from.unit()),
             {team.member(), team.size()});
}

/// Copies row i of `dense` to or from row `numbers[i]` of one of the table's arrays, or row i if
/// `numbers` is null. A number outside the array reads zeros, and writes nothing.
struct CopyNumberedRows {
  ByteRows own;
  InIntegers numbers;
  ByteRows dense;
  bool writes;

  CUEMBED_CALLS_EITHER_SIDE
  template <class Grid>
  CUEMBED_HD void operator()(Grid& grid) const {
    grid.for_each_row(dense.rows, dense.bytes / 4, [&](std::int64_t i, auto /*math*/, auto team) {
      const std::int64_t row = numbers ? numbers[i] : i;
      if (row >= 0 && row < own.rows) {
        return writes ? copy_row(own, row, dense, i, team) : copy_row(dense, i, own, row, team);
      }
      for (std::int64_t k = team.member(); !writes && k < dense.bytes; k += team.size()) {
        dense.row(i)[k] = 0;
      }
    });
  }
};

/// Follows the admission of an `assign`. Of the rows for one id, the last is kept.
struct WriteAssigned {
  IdPass pass;
  ByteRows own;
  ByteRows values;

  CUEMBED_CALLS_EITHER_SIDE
  template <class Grid>
  CUEMBED_HD void operator()(Grid& grid) const {
    const DynamicView& table = *pass.batch.dynamic(0);
    const bool is_refused = pass.flags->is_full != 0;
    if (is_refused && table.evicts()) grid.report({FaultKind::too_many_ids, 0, 0, table.rows.rows});
    DistinctIds distinct(pass.batch, pass.distinct, true);
    distinct.find(grid, [&](std::int64_t i) { return pass.rows[i] >= 0; });
    grid.for_each_row(values.rows, pass.width, [&](std::int64_t i, auto /*math*/, auto team) {
      if (!distinct.is_first(i)) return;
      if (!is_refused) copy_row(own, pass.rows[i], values, i, team);
      if (team.member() != 0 || !table.evicts()) return;
      table.change_usage(pass.rows[i], [&](RowUsage usage) {
        const RowUsage assigned = usage.assigned(table.clock());
        return RowUsage{assigned.uses, is_refused ? usage.last_period : assigned.last_period};
      });
    });
  }
};

struct RemoveIds {
  IdPass pass;
  DistinctScratch scratch;

  CUEMBED_CALLS_EITHER_SIDE
  template <class Grid>
  CUEMBED_HD void operator()(Grid& grid) const {
    const DynamicView& table = *pass.batch.dynamic(0);
    DistinctIds distinct(pass.batch, scratch);
    distinct.find(grid, [&](std::int64_t i) { return pass.rows[i] >= 0; });
    grid.for_each(pass.batch.size(), [&](std::int64_t i) {
      if (distinct.is_first(i))
        table.vacate(static_cast<std::uint32_t>(pass.rows[i]), distinct.rank(i));
    });
    grid.sync();
    grid.for_each(1, [&](std::int64_t /*only*/) {
      const std::uint32_t count = distinct.rank(pass.batch.size());
      table.counters->free += count;
      table.counters->history.removed += count;
      ++table.counters->turnover;
    });
  }
};

/// Puts every id of a map into a larger, empty one.
struct Rehash {
  IdMap from;
  IdMap to;

  CUEMBED_HD std::int64_t size() const { return std::int64_t{from.bucket_count} * IdBucket::cells; }

  CUEMBED_CALLS_EITHER_SIDE
  template <class Grid>
  CUEMBED_HD void operator()(Grid& grid) const {
    grid.for_each(size(), [&](std::int64_t i) {
      const IdBucket& bucket = from.buckets[i / IdBucket::cells];
      const std::uint32_t tag = bucket.tags[i % IdBucket::cells];
      if (tag != 0) to.insert(bucket.ids[i % IdBucket::cells], tag - 1);
    });
  }
};

/// Gives the rows that are in use an optimizer's initial state.
struct ResetState {
  const DynamicView* table;
  int state;

  CUEMBED_CALLS_EITHER_SIDE
  template <class Grid>
  CUEMBED_HD void operator()(Grid& grid) const {
    grid.for_each_row(table->counters->end, table->rows.width,
                      [&](std::int64_t row, auto /*math*/, auto team) {
                        table->states[state].reset(row, table->rows.width, team);
                      });
  }
};

/// The contents of a table, as a checkpoint has them. `rows` and `free_rows` together hold each
/// number below their total count once.
struct StoredIds {
  InIntegers ids;
  InIntegers rows;
  std::int64_t count;
  InIntegers free_rows;
  std::int64_t free_count;
  TableHistory history;
};

/// Fills a table whose map and usage have been cleared. Its rows get their initial numbers.
struct RestoreIds {
  const DynamicView* table;
  StoredIds stored;

  CUEMBED_CALLS_EITHER_SIDE
  template <class Grid>
  CUEMBED_HD void operator()(Grid& grid) const {
    grid.for_each(stored.count, [&](std::int64_t i) {
      const auto row = static_cast<std::uint32_t>(stored.rows[i]);
      table->records[row].id = stored.ids[i];
      table->map.insert(stored.ids[i], row);
      if (table->evicts()) table->usage[row] = RowUsage{1, stored.history.clock.period - 1}.word();
    });
    grid.for_each_row(stored.count, table->rows.width, [&](std::int64_t i, auto math, auto team) {
      table->start_row<decltype(math)>(stored.rows[i], stored.ids[i], team);
    });
    grid.for_each(stored.free_count, [&](std::int64_t i) {
      table->records[i].free_row = static_cast<std::uint32_t>(stored.free_rows[i]);
    });
    grid.for_each(1, [&](std::int64_t /*only*/) {
      DynamicCounters& counters = *table->counters;
      counters.history = stored.history;
      counters.end = static_cast<std::uint32_t>(stored.count + stored.free_count);
      counters.free = static_cast<std::uint32_t>(stored.free_count);
      counters.loaded_at = ++counters.turnover;
      store_relaxed(*table->demand, Demand{counters.entries_seen, counters.size()}.word());
    });
  }
};

}  // namespace cuembed::detail

// The programs that look a batch's ids up in the maps. See pass.hpp.
#pragma once

#include "cuembed/detail/tables/dynamic/pass.hpp"

namespace cuembed::detail {

/// For the GPU, where the pooling would find a bad offset only after ids had been admitted.
struct CheckBags {
  /// As they were given.
  Lookups bags;
  PassFlags* flags;

  CUEMBED_HD std::int64_t size() const {
    if (bags.layout == Layout::fixed) return 0;
    return bags.layout == Layout::csr ? std::int64_t{bags.batch} + 1 : bags.nnz;
  }

  CUEMBED_CALLS_EITHER_SIDE
  template <class Grid>
  CUEMBED_HD void operator()(Grid& grid) const {
    grid.for_each(size(), [&](std::int64_t i) {
      const bool is_good = bags.layout == Layout::csr ? bags.offset_fault(i).kind == FaultKind::none
                                                      : bags.in_batch(bags.offsets_or_ids[i]);
      if (!is_good) store_relaxed(flags->is_bad, 1);
    });
  }
};

struct FindIds {
  IdPass pass;

  /// What all the entries of a feature share.
  struct Cursor {
    FeatureSpan span;
    const DynamicView* dynamic = nullptr;
    IdMap map;
    std::int64_t rows = 0;
    std::int64_t padding = 0;
    bool has_padding = false;
    bool is_changed = false;
  };

  struct Probe {
    const void* address;
    /// Null if the result needs no search. It is then `id`.
    const DynamicView* dynamic;
    std::int64_t id;
    /// Negative for an entry that has none.
    std::int64_t position;
    std::uint32_t home;
    bool is_changed;
  };

  CUEMBED_CALLS_EITHER_SIDE
  template <class Grid>
  CUEMBED_HD void operator()(Grid& grid) const {
    grid.template for_each_probe<Cursor>(
        pass.batch.size(), [&](std::int64_t i, Cursor& cursor) { return locate(grid, i, cursor); },
        [&](std::int64_t /*i*/, const Probe& probe) {
          if (probe.position < 0) return;
          pass.rows.set(probe.position, probe.dynamic != nullptr ? search(grid, probe) : probe.id);
        });
  }

 private:
  CUEMBED_HD Cursor cursor_at(std::int64_t entry) const {
    Cursor cursor;
    cursor.span = pass.batch.span_of(entry);
    if (cursor.span.table < 0) return cursor;
    const TableInfo table = pass.batch.lookups.tables.table(cursor.span.table);
    cursor.dynamic = table.dynamic;
    if (table.dynamic != nullptr) cursor.map = table.dynamic->map;
    cursor.rows = table.matrix.rows;
    cursor.padding = table.padding;
    cursor.has_padding = table.has_padding;
    cursor.is_changed = pass.admits() && !table.is_frozen && load_relaxed(pass.flags->is_bad) == 0;
    return cursor;
  }

  template <class Grid>
  CUEMBED_HD Probe locate(Grid& grid, std::int64_t entry, Cursor& cursor) const {
    const TableLookups& lookups = pass.batch.lookups;
    if (entry >= cursor.span.end) cursor = cursor_at(entry);
    const std::int64_t position =
        pass.batch.has_position(entry) ? pass.batch.position_of(entry) : -1;
    Probe probe{nullptr, nullptr, absent_row, position, 0, cursor.is_changed};
    if (cursor.span.table < 0) return probe;
    const std::int64_t id = lookups.all.indices[position];
    if (lookups.all.is_padding(id) || (cursor.has_padding && id == cursor.padding)) return probe;
    probe.id = id;
    if (cursor.dynamic != nullptr) {
      probe.dynamic = cursor.dynamic;
      probe.home = cursor.map.home_of(id);
      probe.address = cursor.map.buckets + probe.home;
    } else if (id < 0 || id >= cursor.rows) {
      grid.report({FaultKind::index, id, position, cursor.rows,
                   lookups.tables.features[cursor.span.feature].number});
      // Other threads may not see this in time, but `AdmitIds` does.
      if (pass.admits()) store_relaxed(pass.flags->is_bad, 1);
      probe.id = bad_row;
    }
    return probe;
  }

  template <class Grid>
  CUEMBED_HD std::int64_t search(Grid& grid, const Probe& probe) const {
    const DynamicView& table = *probe.dynamic;
    const std::int64_t row = table.map.find(probe.id, probe.home);
    if (row < 0 && pass.use == IdUse::require) {
      grid.report({FaultKind::unknown_id, probe.id, probe.position});
    }
    if (!probe.is_changed) return row;
    if (row < 0) {
      if (pass.use == IdUse::train && !table.admission.admits(probe.id, table.clock())) return row;
      if (load_relaxed(pass.flags->has_wanted) == 0) store_relaxed(pass.flags->has_wanted, 1);
      return wanted_row;
    }
    if (table.evicts() && pass.use == IdUse::train) table.note_use(row);
    if (table.evicts() && pass.use == IdUse::assign) {
      table.change_usage(
          row, [](RowUsage own) { return RowUsage{own.uses | RowUsage::held, own.last_period}; });
    }
    return row;
  }
};

}  // namespace cuembed::detail

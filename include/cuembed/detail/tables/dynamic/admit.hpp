// The program that gives a batch's new ids their rows. See pass.hpp.
//
// If the batch is bad, or a table that only grows has no room, no table admits anything.
#pragma once

#include "cuembed/detail/tables/dynamic/distinct.hpp"
#include "cuembed/detail/tables/dynamic/evict.hpp"

namespace cuembed::detail {

struct AdmitIds {
  IdPass pass;

  CUEMBED_CALLS_EITHER_SIDE
  template <class Grid>
  CUEMBED_HD void operator()(Grid& grid) const {
    if (pass.flags->has_wanted == 0) return tell_host(grid, false);
    if (pass.flags->is_bad != 0) return refuse(grid, false);
    DistinctIds distinct(pass.batch, pass.distinct);
    const auto wanted = [&](std::int64_t entry) { return is_wanted(entry); };
    distinct.find(grid, wanted);
    grid.for_each(pass.table_count, [&](std::int64_t t) { plan(static_cast<int>(t), distinct); });
    grid.sync();
    if (pass.flags->is_full != 0) return refuse(grid, true);
    if (pass.flags->round != 0) {
      Eviction<Grid> eviction(grid, pass);
      eviction.choose();
      if (pass.use == IdUse::assign && pass.plans[0].evicted < pass.plans[0].lacking) {
        grid.for_each(1, [&](std::int64_t /*only*/) { pass.flags->is_full = 1; });
        return refuse(grid, true);
      }
      eviction.free_victims();
    }
    grid.for_each_where(pass.batch.size(), wanted,
                        [&](std::int64_t entry) { give_row(entry, distinct); });
    grid.sync();
    grid.for_each_row(
        distinct.rank(pass.batch.size()), pass.width, [&](std::int64_t i, auto math, auto team) {
          const std::int64_t entry = pass.new_entries[i];
          const std::int64_t row = pass.rows[pass.batch.position_of(entry)];
          if (row < 0) return;
          const DynamicView& table = *pass.batch.dynamic(pass.batch.span_of(entry).table);
          table.start_row<decltype(math)>(row, pass.batch.id_of(entry), team);
        });
    for_each_table(grid, [&](int t, const DynamicView& table) {
      commit(t, table);
      publish(table, 0);
    });
  }

 private:
  CUEMBED_HD bool is_wanted(std::int64_t entry) const {
    return pass.batch.has_position(entry) && pass.rows[pass.batch.position_of(entry)] == wanted_row;
  }

  /// Calls `f(index, view)` for each table that admits ids.
  CUEMBED_CALLS_EITHER_SIDE
  template <class Grid, class F>
  CUEMBED_HD void for_each_table(Grid& grid, const F& f) const {
    grid.for_each(pass.table_count, [&](std::int64_t t) {
      const TableInfo table = pass.batch.lookups.tables.table(static_cast<int>(t));
      if (table.dynamic != nullptr && !table.is_frozen) f(static_cast<int>(t), *table.dynamic);
    });
  }

  CUEMBED_HD void plan(int t, const DistinctIds& distinct) const {
    const TablesView& tables = pass.batch.lookups.tables;
    AdmissionPlan own{};
    for (int rank = tables.first_rank_of(t); rank < tables.first_rank_of(t + 1); ++rank) {
      const int feature = tables.feature_at(rank);
      const std::uint32_t before = distinct.rank(pass.batch.start_of(feature));
      pass.rank_shifts[feature] = own.wanted - before;
      own.wanted += distinct.rank(pass.batch.start_of(feature + 1)) - before;
    }
    if (own.wanted > 0) {
      const DynamicView& table = *pass.batch.dynamic(t);
      own.end = table.counters->end;
      own.free = table.counters->free;
      const auto room = static_cast<std::uint32_t>(table.rows.rows - table.counters->size());
      own.lacking = own.wanted - smaller(own.wanted, room);
      if (own.lacking > 0)
        store_relaxed(table.evicts() ? pass.flags->round : pass.flags->is_full, 1);
    }
    pass.plans[t] = own;
  }

  CUEMBED_HD void give_row(std::int64_t entry, const DistinctIds& distinct) const {
    const std::int64_t first = distinct.first_of(entry);
    const FeatureSpan span = pass.batch.span_of(first);
    const AdmissionPlan own = pass.plans[span.table];
    const DynamicView& table = *pass.batch.dynamic(span.table);
    const std::uint32_t in_batch = distinct.rank(first);
    const std::uint32_t rank = in_batch + pass.rank_shifts[span.feature];
    if (entry == first) pass.new_entries[in_batch] = static_cast<std::uint32_t>(entry);
    if (rank >= own.admitted()) return pass.rows.set(pass.batch.position_of(entry), absent_row);
    const std::uint32_t row = own.row_for(rank, table.records);
    pass.rows.set(pass.batch.position_of(entry), row);
    if (entry != first) return;
    const std::uint64_t id = pass.batch.id_of(entry);
    table.records[row].id = id;
    table.map.insert(id, row);
    const std::uint32_t period = table.clock().period - (pass.use == IdUse::assign ? 1 : 0);
    if (table.evicts()) table.usage[row] = RowUsage{1, period}.word();
  }

  CUEMBED_HD void commit(int t, const DynamicView& table) const {
    const AdmissionPlan own = pass.plans[t];
    if (own.wanted == 0) return;
    DynamicCounters& counters = *table.counters;
    const std::uint32_t reused = smaller(own.admitted(), own.free + own.evicted);
    counters.free = own.free + own.evicted - reused;
    counters.end = own.end + own.admitted() - reused;
    counters.history.admitted += own.admitted();
    counters.history.rejected += own.wanted - own.admitted();
    if (own.evicted == 0) return;
    counters.history.evicted += own.evicted;
    counters.history.hand = EvictionSample{table}.run_of(pass.eviction.searches[t].words);
    ++counters.turnover;
  }

  /// `unmet` are the new ids that got no row.
  CUEMBED_HD void publish(const DynamicView& table, std::uint32_t unmet) const {
    table.counters->entries_seen += pass.batch.size();
    store_relaxed(*table.demand,
                  Demand{table.counters->entries_seen, table.counters->size() + unmet}.word());
  }

  CUEMBED_CALLS_EITHER_SIDE
  template <class Grid>
  CUEMBED_HD void tell_host(Grid& grid, bool is_full) const {
    for_each_table(grid, [&](int t, const DynamicView& table) {
      publish(table, is_full ? pass.plans[t].wanted : 0);
      if (!is_full || pass.plans[t].lacking == 0 || table.evicts() || pass.is_quiet_when_full)
        return;
      grid.report({FaultKind::table_full,
                   std::int64_t{table.counters->size()} + pass.plans[t].wanted, 0, table.rows.rows,
                   pass.batch.lookups.tables.is_set() ? t : -1});
    });
  }

  CUEMBED_CALLS_EITHER_SIDE
  template <class Grid>
  CUEMBED_HD void refuse(Grid& grid, bool is_full) const {
    grid.for_each(pass.batch.size(), [&](std::int64_t entry) {
      if (is_wanted(entry)) pass.rows.set(pass.batch.position_of(entry), absent_row);
    });
    tell_host(grid, is_full);
  }
};

}  // namespace cuembed::detail

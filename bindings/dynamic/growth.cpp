#include "dynamic/growth.hpp"

#include <algorithm>

#include "cuembed/detail/ops/dynamic/declarations.hpp"
#include "ops/operations.hpp"

namespace cuembed::python {
namespace {

struct GrowingTable {
  SharedDynamic* table;
  /// The most entries that the call has for it.
  std::int64_t entries;
};

using GrowingTables = std::vector<GrowingTable>;

constexpr double gibibyte = 1 << 30;

/// What one more row of capacity takes, with its state and its share of the map.
double bytes_per_row(const SharedDynamic& table) {
  const DynamicStats stats = detail::stats_of(table, {});
  return static_cast<double>(stats.row_bytes + stats.state_bytes + stats.map_bytes) /
         static_cast<double>(table.capacity());
}

/// The next capacity in a geometric series. A large table grows by less, to waste less.
std::int64_t next_capacity(const SharedDynamic& table) {
  const bool is_small = bytes_per_row(table) * static_cast<double>(table.capacity()) < gibibyte / 4;
  return table.capacity() + (is_small ? table.capacity() : table.capacity() / 4 + 1);
}

/// The tables that the call may make grow.
GrowingTables growing_tables(const detail::Tables& description, const EntryCounts& entries) {
  std::vector<std::int64_t> own(description.tables.size(),
                                entries.of_features.empty() ? entries.all : 0);
  for (std::size_t f = 0; f < entries.of_features.size(); ++f) {
    if (const int table = description.features[f].table; table >= 0)
      own[table] += entries.of_features[f];
  }
  GrowingTables tables;
  for (const detail::DynamicMember& member : description.dynamic_members()) {
    if (!member.is_frozen && !member.table->view.evicts())
      tables.push_back({&shared(member), own[member.number]});
  }
  return tables;
}

bool may_run_out(const GrowingTable& own) {
  SharedDynamic& table = *own.table;
  const detail::Demand known = table.last_demand();
  return table.may_have_replayed ||
         own.entries + known.rows + table.queued.most_after(known) > table.capacity();
}

void wait_for_demand(const Call& call, const GrowingTables& tables) {
  if (call.device().on_gpu()) {
    gpu::wait_until(call.stream(), [&] {
      // Replays count entries too, so after one only the end of the stream's work tells.
      return std::all_of(tables.begin(), tables.end(), [](const GrowingTable& own) {
        return !own.table->may_have_replayed &&
               own.table->queued.are_all_seen(own.table->last_demand());
      });
    });
  }
  for (const auto& [table, entries] : tables) {
    table->queued.start_from(table->last_demand());
    table->may_have_replayed = table->graph_calls > 0;
  }
}

/// For how many more batches the tables keep room, so that the host may run ahead of the GPU.
std::int64_t batches_ahead(const GrowingTables& tables) {
  constexpr double most_batches = 16;
  double in_use = 0;
  double for_a_batch = 1;
  for (const auto& [table, entries] : tables) {
    in_use += bytes_per_row(*table) * table->last_demand().rows;
    for_a_batch += bytes_per_row(*table) * static_cast<double>(entries);
  }
  const double allowed = std::max(gibibyte - in_use, in_use / 4);
  return static_cast<std::int64_t>(std::min(allowed / for_a_batch, most_batches));
}

void run_reserve(Call& call, SharedDynamic& table, std::int64_t rows) {
  call.run(no_scratch, [&](const auto& device) { detail::run_reserve(device, table, rows); });
}

/// Tries for `wished` rows, and settles for fewer down to `needed`.
void grow(Call& call, SharedDynamic& table, std::int64_t needed, std::int64_t wished) {
  for (wished = std::min(wished, detail::most_dynamic_rows);
       table.graph_calls == 0 && wished > needed + needed / 128;
       wished = needed + (wished - needed) / 4) {
    try {
      return run_reserve(call, table, wished);
    } catch (const std::bad_alloc&) {
      if (needed <= table.capacity()) {
        table.is_short_of_memory = true;
        return;
      }
      call.release_cached_memory(table.example);
    }
  }
  reserve_rows(call, table, needed);
}

/// Returns whether the last attempt had found room.
bool make_room(Call& call, const GrowingTables& tables, bool repeats) {
  const std::int64_t batches = repeats && call.device().on_gpu() ? batches_ahead(tables) : 0;
  bool had_room = true;
  for (const auto& [table, entries] : tables) {
    const std::int64_t needed = table->last_demand().rows;
    const std::int64_t ahead = table->is_short_of_memory ? 0 : batches;
    had_room = had_room && needed <= table->capacity();
    if (needed + (ahead + 1) / 2 * entries <= table->capacity()) continue;
    grow(call, *table, needed, std::max(next_capacity(*table), needed + ahead * entries));
  }
  return had_room;
}

}  // namespace

void allocate_for(Call& call, const SharedDynamic& table, const std::string& what,
                  const std::function<void()>& allocate) {
  for (const bool is_last : {false, true}) {
    try {
      return allocate();
    } catch (const std::bad_alloc&) {
      if (!is_last) call.release_cached_memory(table.example);
    }
  }
  call.fail(PyExc_MemoryError, "there is not enough memory on ", table.device.text(), " for ", what,
            "; nothing was changed");
}

void reserve_rows(Call& call, SharedDynamic& table, std::int64_t rows) {
  if (rows > table.capacity() && !table.view.evicts()) {
    call.refuse_under_capture("the growth of a table", "waits for the GPU");
    if (is_held_by_graph(table)) {
      call.fail(PyExc_RuntimeError, "a dynamic table must grow to ", rows,
                " rows, but a CUDA graph "
                "has its addresses; delete the graph, reserve() more rows, and capture it again");
    }
  }
  allocate_for(call, table, detail::join_text("a dynamic table of ", rows, " rows"),
               [&] { run_reserve(call, table, rows); });
}

void admit_with_room(Call& call, CallTables& held, const EntryCounts& entries,
                     const std::function<void()>& attempt) {
  detail::Tables& description = held.changeable();
  for (const detail::DynamicMember& member : description.dynamic_members()) {
    if (!member.is_frozen) shared(member).forget_listing();
  }
  const bool may_grow = !call.is_capturing() && entries.all > 0;
  const GrowingTables tables = may_grow ? growing_tables(description, entries) : GrowingTables();
  for (;;) {
    const bool must_look = std::any_of(tables.begin(), tables.end(), may_run_out);
    // This comes first, since an attempt that throws may already have been counted on the device.
    for (const GrowingTable& own : tables) own.table->queued.add(entries.all, own.entries);
    description.is_quiet_when_full = must_look;
    attempt();
    if (!must_look) return;
    wait_for_demand(call, tables);
    if (make_room(call, tables, entries.repeats)) return;
    held.follow_growth(call);
  }
}

}  // namespace cuembed::python

// The operations on a dynamic table itself, declared as those of ops/declarations.hpp are. What the
// other operations do for such a table is in resolve.hpp.
#pragma once

#include <vector>

#include "cuembed/detail/ops/declarations.hpp"
#include "cuembed/detail/tables/dynamic/edits.hpp"

namespace cuembed::detail {

/// Sets up `table`, which is new. A width of 0 makes a map for rows that lie elsewhere.
template <class Device>
void run_make_dynamic(const Device& device, Dynamic& table, std::int64_t width, DType dtype,
                      const DynamicOptions& options);

template <class Device>
void run_reserve(const Device& device, Dynamic& table, std::int64_t rows);

/// See `InitialRows::key`.
template <class Device>
void run_set_initial_key(const Device& device, Dynamic& table, std::uint64_t key);

/// `optimizer` is the address of its step count.
template <class Device>
void run_carry_state(const Device& device, Dynamic& table, const void* optimizer, StateShape shape,
                     const std::vector<StateArray>& arrays);

template <class Device>
void run_drop_state(const Device& device, Dynamic& table, const void* optimizer);

// In these three, `table` is a lone dynamic table.

template <class Device>
void run_read_rows(const Device& device, const Tables& table, InIntegers ids, OutMatrix out);

template <class Device>
void run_assign(const Device& device, const Tables& table, InIntegers ids, InMatrix rows);

template <class Device>
void run_remove(const Device& device, const Tables& table, InIntegers ids, std::int64_t count);

/// A list of ids as a batch of such a table.
inline TableLookups lookup_of_ids(const Tables& table, InIntegers ids, std::int64_t count) {
  return make_lookups(Operation::dynamic_table, table, FixedBags(ids, count, 1));
}

/// The scratch of any of those three.
inline std::size_t edit_scratch(const Tables& table, std::int64_t count) {
  check_index_count(Operation::dynamic_table, count);
  Arena arena;
  take_id_pass(arena, table, {lookup_of_rows(nullptr, count, 0), table.view, 0, false},
               IdUse::assign);
  return arena.bytes_needed();
}

template <class Device>
void run_unpin(const Device& device, const Tables& tables);

template <class Device>
void run_copy_rows(const Device& device, const CopyNumberedRows& copy);

/// The table must have the capacity for what is stored.
template <class Device>
void run_restore(const Device& device, const Dynamic& table, const StoredIds& stored);

// The rest wait, and give their results on the host.

template <class Device>
DynamicCounters run_read_counters(const Device& device, const Dynamic& table);

struct ListedIds {
  /// In the order of their rows.
  std::vector<std::int64_t> ids;
  std::vector<std::int64_t> rows;
  /// The stack of free rows, from its bottom.
  std::vector<std::int64_t> free_rows;
};

template <class Device>
ListedIds run_list_ids(const Device& device, const Dynamic& table);

inline DynamicStats stats_of(const Dynamic& table, const DynamicCounters& counters) {
  const auto bytes = [](const auto& memory) { return static_cast<std::int64_t>(memory->bytes()); };
  const auto count = [](std::uint64_t total) { return static_cast<std::int64_t>(total); };
  const TableHistory& history = counters.history;
  const std::int64_t admission = std::int64_t{table.view.admission.cell_count} * 4;
  std::int64_t state = 0;
  for (const CarriedArrays& own : table.states) state += bytes(own.planes) + bytes(own.rows);
  return {counters.size(),
          table.capacity(),
          count(history.admitted),
          count(history.evicted),
          count(history.removed),
          count(history.rejected),
          bytes(table.rows),
          state,
          bytes(table.buckets) + bytes(table.records) + bytes(table.fixed) - admission,
          admission};
}

}  // namespace cuembed::detail

// The operations that read or change a dynamic table's ids and rows outside of training.
#pragma once

#include "cuembed/detail/ops/dynamic/memory.hpp"

namespace cuembed::detail {

template <class Ctx>
IdPass find_listed(Ctx& context, const Tables& table, InIntegers ids, std::int64_t count,
                   IdUse use) {
  const TableLookups lookups = lookup_of_ids(table, ids, count);
  return run_id_pass(context, table, {lookups, lookups}, use);
}

inline void check_like_rows(const char* name, InMatrix rows, InMatrix table) {
  check_shape(Operation::dynamic_table, name, rows, rows.rows, table.width);
  require(rows.dtype == table.dtype, Operation::dynamic_table, name,
          " has another type than the table");
}

template <class Device>
void run_copy_rows(const Device& device, const CopyNumberedRows& copy) {
  Context<Device> context(device, Operation::dynamic_table);
  run_phase(context, 16 * copy.dense.rows, copy);
}

template <class Device>
void run_read_rows(const Device& device, const Tables& table, InIntegers ids, OutMatrix out) {
  auto context = context_of(device, *first_table(table.dynamic));
  const OutMatrix own = table.tables[0].matrix;
  check_like_rows("out", out, own);
  check_rows_apart(Operation::dynamic_table, "out", out.rows, out.width, out.stride);
  const IdPass pass = find_listed(context, table, ids, out.rows, IdUse::require);
  run_copy_rows(device, {ByteRows::of(own), pass.rows, ByteRows::of(out), false});
}

template <class Device>
void run_assign(const Device& device, const Tables& table, InIntegers ids, InMatrix rows) {
  auto context = context_of(device, *first_table(table.dynamic));
  const OutMatrix own = table.tables[0].matrix;
  check_like_rows("rows", rows, own);
  const IdPass pass = find_listed(context, table, ids, rows.rows, IdUse::assign);
  admit_ids(context, pass);
  run_program(context, 16 * rows.rows, WriteAssigned{pass, ByteRows::of(own), ByteRows::of(rows)});
}

template <class Device>
void run_remove(const Device& device, const Tables& table, InIntegers ids, std::int64_t count) {
  auto context = context_of(device, *first_table(table.dynamic));
  const IdPass pass = find_listed(context, table, ids, count, IdUse::find);
  run_program(context, count, RemoveIds{pass, DistinctScratch(context, count)});
}

template <class Device>
void run_unpin(const Device& device, const Tables& tables) {
  constexpr Operation operation = Operation::dynamic_table;
  check_device(operation, tables, Context<Device>::on_gpu);
  if (!any_evicts(tables.dynamic_members())) return;
  Context<Device> context(device, operation);
  advance_clocks(context, tables, nullptr);
}

template <class Device>
void run_restore(const Device& device, const Dynamic& table, const StoredIds& stored) {
  auto context = context_of(device, table);
  require(stored.count + stored.free_count <= table.capacity(), Operation::dynamic_table,
          "the table has no room for what is stored");
  const DynamicView& view = table.view;
  zero_bytes(context, view.map.buckets, table.buckets->bytes());
  zero_bytes(context, view.admission.cells, view.admission.cell_count * sizeof(std::uint32_t));
  if (view.evicts()) zero_bytes(context, view.usage, table.capacity() * sizeof(std::uint64_t));
  run_phase(context, 16 * stored.count + stored.free_count + 1,
            RestoreIds{table.on_device, stored});
}

template <class Device>
DynamicCounters run_read_counters(const Device& device, const Dynamic& table) {
  auto context = context_of(device, table);
  DynamicCounters counters;
  read_back(context, &counters, table.view.counters, sizeof(counters));
  return counters;
}

template <class Device>
ListedIds run_list_ids(const Device& device, const Dynamic& table) {
  const DynamicCounters counters = run_read_counters(device, table);
  auto context = context_of(device, table);
  std::vector<RowRecord> records(counters.end);
  read_back(context, records.data(), table.view.records, records.size() * sizeof(RowRecord));
  ListedIds listed;
  std::vector<bool> is_free(counters.end);
  for (std::uint32_t i = 0; i < counters.free; ++i) {
    listed.free_rows.push_back(records[i].free_row);
    is_free[records[i].free_row] = true;
  }
  listed.ids.reserve(counters.size());
  listed.rows.reserve(counters.size());
  for (std::uint32_t row = 0; row < counters.end; ++row) {
    if (is_free[row]) continue;
    listed.ids.push_back(static_cast<std::int64_t>(records[row].id));
    listed.rows.push_back(row);
  }
  return listed;
}

}  // namespace cuembed::detail

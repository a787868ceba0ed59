// The operations on a cache itself. resolve.hpp has what other operations do first if a table has
// one.
#pragma once

#include "cuembed/detail/ops/declarations.hpp"
#include "cuembed/detail/ops/resolve.hpp"
#include "cuembed/detail/tables/cache/layout.hpp"

namespace cuembed::detail {

template <class Device>
Context<Device> context_of(const Device& device, const Cache& cache,
                           Operation operation = Operation::cached_table) {
  check_device(operation, "a table's cache is", cache.on_gpu, Context<Device>::on_gpu);
  return Context<Device>(device, operation);
}

template <class Device>
std::shared_ptr<Cache> run_make_cache(const Device& device, const Table& table,
                                      std::int64_t cache_rows, Buffer storage) {
  constexpr Operation operation = Operation::cached_table;
  with_rows(table.matrix, table.format, [&](const auto& rows) {
    check_table(operation, "the table", rows, Context<Device>::on_gpu);
  });
  require(!table.dynamic, operation, "a table of raw ids cannot stand behind a cache");
  const Region host = region_of_table("the table", table);
  Arena arena(storage.data);
  auto cache = std::make_shared<Cache>(lay_out_cache(arena, table, cache_rows));
  check_storage(operation, storage, arena, "the cache");
  check_apart(operation, region("storage", storage), host);
  cache->on_gpu = Context<Device>::on_gpu;
  cache->storage = storage;
  lay_out_combined_view(cache->view);

  Context<Device> context(device, operation);
  check_reachable(context, host);
  const CacheView& view = cache->view;
  for_each(context, 1, SetValue<CacheView>{cache->on_device, view});
  for_each(context, 1, SetValue<CacheCounters>{view.counters, {}});
  run_list(context, {view.slot_count()}, Mapping::thread_per_item, EmptySlot{view});
  return cache;
}

template <class Device>
void run_flush(const Device& device, const Cache& cache) {
  auto context = context_of(device, cache);
  const ListSize slots{cache.view.slot_count()};
  run_list(context, slots, Mapping::warp_per_item, WriteBackSlot{cache.view});
  run_list(context, slots, Mapping::thread_per_item, MarkSlotClean{cache.view});
}

template <class Device>
void run_invalidate(const Device& device, const Cache& cache) {
  auto context = context_of(device, cache);
  run_list(context, {cache.view.slot_count()}, Mapping::thread_per_item, EmptySlot{cache.view});
}

template <class Device>
void run_carry_state(const Device& device, Cache& cache, StateShape shape, float* state,
                     Buffer storage) {
  constexpr Operation operation = Operation::cached_table;
  auto context = context_of(device, cache);
  require(!cache.quantization, operation, "a quantized table has no optimizer state");
  CacheView view = cache.view;
  const StateLayout in_table = state_layout(shape, view.host.rows);
  const Region host = region("the state", OutFloats(state), in_table.floats());
  check_state(operation, "the state", state, in_table.floats());
  const StateLayout in_slots = state_layout(shape, view.cached.rows);
  Arena arena(storage.data);
  float* const cached_state = arena.take<float>(in_slots.floats());
  if (shape.arrays() > 0) check_storage(operation, storage, arena, "the cached state");
  check_all_apart(operation, {host, region("storage", storage), region("the table", view.host.rows),
                              region("the cache", cache.storage)});
  check_reachable(context, host);
  view.state = shape;
  view.host.state = in_table.view(state, view.host.rows.width);
  view.cached.state = in_slots.view(cached_state, view.host.rows.width);

  run_flush(device, cache);
  run_invalidate(device, cache);
  for_each(context, 1, SetValue<CacheView>{cache.on_device, view});
  cache.view = view;
}

template <class Device>
void run_prefetch(const Device& device, const Tables& cached, const Bags& bags,
                  const std::function<Device()>& mover) {
  constexpr Operation operation = Operation::prefetch;
  const TableLookups lookups = make_lookups(operation, cached, bags);
  auto context = context_of(device, *cached.caches[0], operation);
  check_entries(context, lookups.all);
  const List<RowMove> moves = plan_moves(context, cached, lookups, Purpose::prefetch).moves;
  Context<Device> moving(mover(), operation);
  run_list(moving, moves.size(), Mapping::few_warps, MoveRows{moves.items});
}

template <class Device>
void run_write_stats(const Device& device, const Cache& cache, CacheStats* stats) {
  auto context = context_of(device, cache);
  require(stats != nullptr, Operation::cached_table, "stats is null");
  check_reachable(context, region("stats", stats, sizeof(CacheStats)));
  for_each(context, 1, WriteStats{cache.view.counters, stats});
}

}  // namespace cuembed::detail

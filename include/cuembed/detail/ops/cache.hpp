// What other operations do first if a table has a cache, and the operations on a cache itself.
#pragma once

#include "cuembed/detail/ops/backends.hpp"
#include "cuembed/detail/ops/declarations.hpp"
#include "cuembed/detail/tables/cache/layout.hpp"
#include "cuembed/detail/tables/cache/lookups.hpp"
#include "cuembed/detail/tables/cache/updates.hpp"

namespace cuembed::detail {

/// Finds the rows and gives out the slots, but moves nothing yet.
template <class Ctx>
CachePass plan_moves(Ctx& context, const SetFacts& set, const SetLookups& lookups,
                     Purpose purpose) {
  const CachePass pass = take_cache_pass(context, set, lookups, purpose);
  run_list(context, {set.table_count()}, Mapping::thread_per_item, BeginPass{pass});
  run_list(context, {lookups.all.nnz}, Mapping::thread_per_item,
           FindRows<decltype(context.report)>{pass, context.report});
  run_list(context, pass.asked.size(), Mapping::thread_per_item, AdmitRows{pass});
  return pass;
}

/// The bags of `given`, or the same in another `order`, with indices into the caches' windows.
template <class Ctx>
Lookups through_caches(Ctx& context, const SetFacts& set, const SetLookups& given, Lookups order,
                       Purpose purpose) {
  const CachePass pass = plan_moves(context, set, given, purpose);
  run_list(context, pass.moves.size(), Mapping::warp_per_item, MoveRows{pass.moves.items});
  run_list(context, pass.missing.size(), Mapping::thread_per_item,
           FindNewRows<decltype(context.report)>{pass, context.report});
  order.indices = pass.ids;
  order.padding = -1;
  order.has_padding = true;
  return order;
}

/// Null for a table without one.
template <class Ctx>
const SetFacts* checked_cache(Operation operation, const SetLayout* cached, const Region& output) {
  if (cached == nullptr) return nullptr;
  const SetFacts& set = SetAccess::on(operation, *cached, Ctx::on_gpu);
  check_apart(operation, output, set);
  return &set;
}

/// `through_caches` for a lone table, which it replaces with the window.
template <class Ctx, class T>
Lookups through_cache(Ctx& context, const SetFacts& set, Matrix<const T>& table,
                      const Lookups& given, const Lookups& order, Purpose purpose) {
  Lookups windowed = through_caches(context, set, lone_lookups(set, given), order, purpose);
  table = InMatrix(set.caches[0]->view.window).template as<T>();
  windowed.num_rows = table.rows;
  return windowed;
}

/// The places of an update's runs; see `UpdateRows`. Without `table_starts`, all are of table
/// `only`.
template <class Ctx>
Places place_runs(Ctx& context, const SetFacts& set, int only, const TransposedView& transposed) {
  const Places places = take_places(context, transposed.nnz);
  run_list(context, {1}, Mapping::thread_per_item, SetValue<std::uint32_t>{places.spills, 0});
  run_list(context, {transposed.nnz}, Mapping::thread_per_item,
           PlaceRuns{transposed, set.view, set.table_count(), only, places});
  return places;
}

template <class Device>
Context<Device> context_of(const Device& device, Operation operation, const SetLayout& layout) {
  SetAccess::on(operation, layout, Context<Device>::on_gpu);
  return Context<Device>(device, operation);
}

template <class Device>
std::shared_ptr<Cache> run_place_cache(const Device& device, InMatrix table,
                                       std::int64_t cache_rows, Buffer storage) {
  constexpr Operation operation = Operation::cached_table;
  check_table(operation, "the table", table, Context<Device>::on_gpu);
  Arena arena(storage.data);
  auto cache = std::make_shared<Cache>(lay_out_cache(arena, table, cache_rows));
  require(storage.data != nullptr && storage.bytes >= arena.bytes_needed(), operation,
          "storage has ", storage.bytes, " bytes, but the cache needs ", arena.bytes_needed());
  check_apart(operation, region("storage", storage), region("the table", table));
  cache->on_gpu = Context<Device>::on_gpu;
  cache->storage = storage;
  lay_window(cache->view);

  Context<Device> context(device, operation);
  check_reachable(context, region("the table", table));
  const CacheView& view = cache->view;
  run_list(context, {1}, Mapping::thread_per_item, SetValue<CacheView>{cache->placed, view});
  run_list(context, {1}, Mapping::thread_per_item, SetValue<CacheCounters>{view.counters, {}});
  run_list(context, {view.slot_count()}, Mapping::thread_per_item, EmptySlot{view});
  return cache;
}

template <class Device>
void run_flush(const Device& device, const SetLayout& layout) {
  auto context = context_of(device, Operation::cached_table, layout);
  const CacheView& view = SetAccess::cache_of(layout).view;
  run_list(context, {view.slot_count()}, Mapping::warp_per_item, WriteBackSlot{view});
  run_list(context, {view.slot_count()}, Mapping::thread_per_item, MarkSlotClean{view});
}

template <class Device>
void run_invalidate(const Device& device, const SetLayout& layout) {
  auto context = context_of(device, Operation::cached_table, layout);
  const CacheView& view = SetAccess::cache_of(layout).view;
  run_list(context, {view.slot_count()}, Mapping::thread_per_item, EmptySlot{view});
}

template <class Device>
void run_carry_state(const Device& device, const SetLayout& layout, StateShape shape, float* state,
                     Buffer storage) {
  constexpr Operation operation = Operation::cached_table;
  auto context = context_of(device, operation, layout);
  Cache& cache = SetAccess::cache_of(layout);
  CacheView view = cache.view;
  Arena arena(storage.data);
  view.state = shape;
  view.host = {view.host.rows, state, plane_floats(shape, view.host.rows.rows)};
  view.cached = {view.cached.rows, take_cached_state(arena, view, shape),
                 plane_floats(shape, view.slot_count())};
  const Region host = region("the state", OutFloats(state), host_state_floats(view));
  require(host.bytes == 0 || (state != nullptr && host.first % 16 == 0), operation,
          "the state is null or not aligned to 16 bytes");
  require(shape.planes == 0 || (storage.data != nullptr && storage.bytes >= arena.bytes_needed()),
          operation, "storage has ", storage.bytes, " bytes, but the cached state needs ",
          arena.bytes_needed());
  check_all_apart(operation, {host, region("storage", storage), region("the table", view.host.rows),
                              region("the cache", cache.storage)});
  check_reachable(context, host);

  run_flush(device, layout);
  run_invalidate(device, layout);
  run_list(context, {1}, Mapping::thread_per_item, SetValue<CacheView>{cache.placed, view});
  cache.view = view;
}

template <class Device>
void run_prefetch(const Device& device, const SetLayout& layout, const Bags& bags,
                  const std::function<Device()>& mover) {
  constexpr Operation operation = Operation::prefetch;
  const SetFacts& set = SetAccess::of(layout);
  const Lookups lookups = make_lookups(operation, bags, Mode::sum, set.total_rows);
  auto context = context_of(device, operation, layout);
  check_entries(context, lookups);
  const List<RowMove> moves =
      plan_moves(context, set, lone_lookups(set, lookups), Purpose::prefetch).moves;
  Context<Device> moving(mover(), operation);
  run_list(moving, moves.size(), Mapping::few_warps, MoveRows{moves.items});
}

template <class Device>
void run_write_stats(const Device& device, const SetLayout& layout, CacheStats* stats) {
  auto context = context_of(device, Operation::cached_table, layout);
  require(stats != nullptr, Operation::cached_table, "stats is null");
  check_reachable(context, region("stats", stats, sizeof(CacheStats)));
  run_list(context, {1}, Mapping::thread_per_item,
           WriteStats{SetAccess::cache_of(layout).view.counters, stats});
}

}  // namespace cuembed::detail

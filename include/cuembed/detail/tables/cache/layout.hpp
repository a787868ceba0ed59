// Lays a cache out in its storage.
#pragma once

#include <algorithm>

#include "cuembed/detail/base/arena.hpp"
#include "cuembed/detail/base/checks.hpp"
#include "cuembed/detail/tables/table.hpp"

namespace cuembed::detail {

inline Region region_of_table(const char* name, const Table& table) {
  return with_rows(table.matrix, table.format,
                   [&](const auto& rows) { return region(name, rows); });
}

/// The bytes by which the table starts past a multiple of its elements' size.
inline std::intptr_t misalignment(const CacheView& view) {
  return reinterpret_cast<std::intptr_t>(view.host.rows.data) % view.stride_unit;
}

/// Lays out all of a cache but its combined view.
inline Cache lay_out_cache(Arena& arena, const Table& given, std::int64_t cache_rows) {
  constexpr Operation operation = Operation::cached_table;
  const InMatrix table = given.matrix;
  require(cache_rows >= 1, operation, "cache_rows is ", cache_rows, ", expected 1 or more");
  require(table.width >= 1 && table.width <= 1 << 30, operation, "the table has width ",
          table.width, ", expected 1 to 2^30");
  cache_rows = std::min(cache_rows, std::max<std::int64_t>(table.rows, 1));
  // An update names a slot or a row of the table by one number of 32 bits.
  require(table.rows < std::int64_t{no_row} - most_ways - cache_rows, operation, "the table has ",
          table.rows, " rows and the cache ", cache_rows, ", expected fewer than 2^32 - ",
          most_ways + 1, " together");
  Cache cache;
  CacheView& view = cache.view;
  view.buckets = static_cast<std::uint32_t>(ceil_div<std::int64_t>(cache_rows, most_ways));
  view.ways = static_cast<std::uint32_t>(ceil_div<std::int64_t>(cache_rows, view.buckets));
  const std::int64_t slots = view.slot_count();
  cache.on_device = arena.take<CacheView>(1);
  view.counters = arena.take<CacheCounters>(1);
  view.slots = arena.take<CacheSlot>(slots);
  view.wanted = arena.take<std::uint32_t>(slots);
  view.host.rows = as_writable(table);
  view.row_bytes = region_of_table("", given).bytes;
  view.stride_unit = given.format.is_quantized ? 1 : size_of(table.dtype);
  if (given.format.is_quantized) cache.quantization = given.format.quantization;
  // The slots lie a whole number of elements from the table, so that one view can span both.
  char* const bytes = arena.take<char>(slots * view.row_bytes + view.stride_unit);
  view.cached.rows = {bytes != nullptr ? bytes + misalignment(view) : nullptr, table.dtype, slots,
                      table.width, view.row_bytes / view.stride_unit};
  return cache;
}

inline std::size_t cache_bytes(const Table& table, std::int64_t cache_rows) {
  Arena arena;
  lay_out_cache(arena, table, cache_rows);
  return arena.bytes_needed();
}

/// The view's rows are as aligned as the table's, so that kernels load them in the same way and
/// give the same bits.
inline void lay_out_combined_view(CacheView& view) {
  const OutMatrix table = view.host.rows;
  const std::int64_t size = view.stride_unit;
  const auto region_of = [&](OutMatrix m) {
    return region_of_rows("", m.data, m.rows, view.row_bytes, m.stride * size);
  };
  const Region host = region_of(table.rows > 0 ? table : view.cached.rows);
  const Region cached = region_of(view.cached.rows);
  const auto unit = static_cast<std::int64_t>(
      widest_access((host.first - misalignment(view)) | host.pitch | view.row_bytes));
  const std::intptr_t first = std::min(host.first, cached.first);
  const auto rows_of = [&](OutMatrix m) {
    return CombinedRows{(reinterpret_cast<std::intptr_t>(m.data) - first) / unit,
                        m.stride * size / unit};
  };
  view.combined = {reinterpret_cast<void*>(first),  // NOLINT(*-int-to-ptr)
                   table.dtype, (std::max(host.end(), cached.end()) - first) / unit, table.width,
                   unit / size};
  view.host_rows = rows_of(table);
  view.cached_rows = rows_of(view.cached.rows);
}

}  // namespace cuembed::detail

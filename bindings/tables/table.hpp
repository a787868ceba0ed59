// One table argument of any kind: an array, the `BoundCache` of a CachedTable, a `BoundDynamic`, or
// the tuple of a QuantizedTable. A new kind of table starts here.
#pragma once

#include "dynamic/table.hpp"
#include "tables/cache.hpp"
#include "tables/quantized.hpp"

namespace cuembed::python {

/// The C++ object behind `object`, or null if it is of another class. This costs one comparison,
/// where `nb::isinstance` looks the class up each time.
template <class T>
T* bound_as(nb::handle object) {
  static const nb::handle type = nb::type<T>();
  return object.type().is(type) ? nb::inst_ptr<T>(object) : nullptr;
}

/// The array that has a table's device and framework, under the table's name.
inline Argument primary_array(Argument table) {
  if (const auto* cache = bound_as<BoundCache>(table.object)) {
    return {cache->primary().object, table.name};
  }
  if (const auto* dynamic = bound_as<BoundDynamic>(table.object)) {
    return {dynamic->primary().object, table.name};
  }
  if (is_packed(table.object)) return {PyTuple_GetItem(table.object.ptr(), 0), table.name};
  return table;
}

/// Results for such a table come in the framework of the ids.
inline bool has_raw_ids(nb::handle table) {
  return bound_as<BoundDynamic>(table) != nullptr ||
         (is_packed(table) && PyTuple_Size(table.ptr()) > 3);
}

struct ImportedTable {
  detail::Table description;
  /// Keeps the rows alive. It is empty for a cached or a dynamic table, which does that itself.
  Array array;
  BoundCache* cache = nullptr;
};

inline ImportedTable import_table(Call& call, Argument table) {
  if (auto* cache = bound_as<BoundCache>(table.object)) {
    cache->check_device(call);
    return {cache->cache(), {}, cache};
  }
  if (const auto* dynamic = bound_as<BoundDynamic>(table.object)) {
    lease_dynamic(call, *dynamic);
    return {{dynamic->table, dynamic->is_frozen}, {}};
  }
  if (is_packed(table.object)) {
    const auto described = nb::borrow<nb::tuple>(table.object);
    Packed packed(call, described, table.name);
    detail::Table rows = packed.matrix;
    if (has_raw_ids(described)) {
      const auto& map = nb::cast<const BoundDynamic&>(described[3]);
      check_not_abandoned(call, *map.table);
      lease_dynamic(call, map);
      rows.dynamic = map.table;
    }
    return {std::move(rows), std::move(packed.array)};
  }
  Array array = read_table(call, table.object, table.name);
  return {array.matrix(), std::move(array)};
}

}  // namespace cuembed::python

// A call's tables as kernels see them. tables.hpp has what the host knows.
#pragma once

#include <cstdint>

#include "cuembed/detail/base/arena.hpp"
#include "cuembed/detail/engine/parts.hpp"
#include "cuembed/detail/engine/sources.hpp"
#include "cuembed/detail/tables/table.hpp"

namespace cuembed::detail {

/// A `Table` as kernels see it.
struct TableInfo {
  OutMatrix matrix;
  /// In device memory, or null.
  const CacheView* cache = nullptr;
  /// The rows of the tables before this one. A transpose numbers all the tables' rows in turn.
  std::int64_t first_row = 0;
  /// The optimizer state of the tables before this one. Cached and dynamic tables keep theirs
  /// apart.
  StateSize state_before;
  int access_width = 0;
  StorageFormat format;
  /// The index of its step count among the optimizer's.
  int counter = 0;
  bool is_frozen = false;
  /// In a set, the index that is absent from this table's bags.
  bool has_padding = false;
  std::int64_t padding = 0;
  /// In device memory, or null. The `rows` of a dynamic table's matrix is its capacity.
  const DynamicView* dynamic = nullptr;

  /// Whether it only keeps the place of a table that an update leaves out.
  CUEMBED_HD bool is_blank() const { return matrix.width == 0; }
};

/// `Tables` as kernels see them. A set's arrays are in device memory. A lone table travels in the
/// kernel's arguments instead, so that it needs no storage.
struct TablesView {
  TableInfo* tables = nullptr;
  FeatureInfo* features = nullptr;
  /// The features' numbers in the order of their tables. After them stands, for each table and one
  /// more, how many features the tables before it have.
  std::int32_t* features_by_table = nullptr;
  int feature_count = 1;
  TableInfo lone_table;
  /// Whether each table has a step count of its own. Otherwise all share the first.
  bool has_own_counters = false;

  CUEMBED_HD bool is_set() const { return tables != nullptr; }
  CUEMBED_HD TableInfo table(int i) const { return is_set() ? tables[i] : lone_table; }
  /// The feature that has this rank in the order of the tables.
  CUEMBED_HD int feature_at(int rank) const { return is_set() ? features_by_table[rank] : 0; }
  CUEMBED_HD int first_rank_of(int table) const {
    return is_set() ? features_by_table[feature_count + table] : table;
  }
  /// The same features, with each `column` replaced by its `padded_column`.
  FeatureInfo* padded_features() const { return features + feature_count; }
};

inline void lay_out_set(Arena& arena, std::int64_t tables, std::int64_t features,
                        TablesView& view) {
  view.tables = arena.take<TableInfo>(tables);
  view.features = arena.take<FeatureInfo>(2 * features);
  view.features_by_table = arena.take<std::int32_t>(features + tables + 1);
  view.feature_count = static_cast<int>(features);
}

}  // namespace cuembed::detail

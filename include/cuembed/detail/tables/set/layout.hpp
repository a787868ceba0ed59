// What is known of a set of tables, on the host and on its device.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "cuembed/detail/base/arena.hpp"
#include "cuembed/detail/engine/rounding.hpp"
#include "cuembed/detail/engine/sources.hpp"
#include "cuembed/detail/tables/cache/cache.hpp"
#include "cuembed/detail/tables/quantized/formats.hpp"

namespace cuembed {

/// One input of a model: the table that it looks up, by its place in the set, and how it pools.
struct Feature {
  int table;
  Mode mode;
};

namespace detail {

struct TableInfo {
  /// A quantized table is here `as_planned`.
  OutMatrix matrix;
  /// With the tables laid end to end.
  std::int64_t first_row = 0;
  /// The same in an optimizer's state, which stays aligned and leaves cached tables out.
  std::int64_t first_state_row = 0;
  std::int64_t first_element = 0;
  /// On the set's device. With one, `matrix` is the table behind it.
  const CacheView* cache = nullptr;
};

/// A table as a set is given it.
struct GivenTable : InMatrix {
  GivenTable(InMatrix plain) : InMatrix(plain) {}
  GivenTable(std::shared_ptr<Cache> own) : InMatrix(own->view.host.rows), cache(std::move(own)) {}

  std::shared_ptr<Cache> cache;
};

/// The set as kernels see it. A lone table needs no arrays.
struct SetView {
  TableInfo* tables = nullptr;
  FeatureInfo* features = nullptr;
  int feature_count = 0;
  TableInfo lone_table;

  CUEMBED_HD TableInfo table(int i) const { return tables != nullptr ? tables[i] : lone_table; }
};

inline SetView lay_out_set(Arena& arena, std::size_t tables, std::size_t features) {
  return {arena.take<TableInfo>(static_cast<std::int64_t>(tables)),
          arena.take<FeatureInfo>(static_cast<std::int64_t>(features)),
          static_cast<int>(features),
          {}};
}

struct SetFacts {
  std::vector<TableInfo> tables;
  std::vector<FeatureInfo> features;
  /// Of those tables that have one.
  std::vector<std::shared_ptr<Cache>> caches;
  SetView view;
  bool on_gpu = false;
  bool is_quantized = false;
  Quantization quantization = Quantization::int8;
  std::int64_t total_rows = 0;
  std::int64_t state_rows = 0;
  std::int64_t total_elements = 0;
  std::int64_t total_width = 0;
  std::int64_t max_width = 0;
  std::int64_t output_width = 0;
  /// The least of the tables'.
  int access_width = 16;
  unsigned modes = 0;
  /// Of the shapes and the features, to tell whose a transpose is; 0 for a lone table.
  std::uint64_t fingerprint = 0;

  int table_count() const { return static_cast<int>(tables.size()); }
  int feature_count() const { return static_cast<int>(features.size()); }
  DType dtype() const { return tables[0].matrix.dtype; }
  bool has(Mode mode) const { return ((modes >> static_cast<int>(mode)) & 1U) != 0; }

  void add(const GivenTable& table) {
    if (table.cache) caches.push_back(table.cache);
    add(table, detail::access_width(table), table.cache ? table.cache->placed : nullptr);
  }

  void add(const QuantizedMatrix& table) {
    require(!is_quantized || table.format == quantization, Operation::table_set, "table ",
            tables.size(), " has another format than table 0: the tables of a set share one");
    is_quantized = true;
    quantization = table.format;
    add(as_planned(table), detail::access_width(table), nullptr);
  }

 private:
  void add(InMatrix table, int table_access_width, const CacheView* cache) {
    // Only calls that were given the tables as writable write to them.
    const OutMatrix matrix{const_cast<void*>(table.data), table.dtype, table.rows, table.width,
                           table.stride};
    tables.push_back({matrix, total_rows, state_rows, total_elements, cache});
    total_rows += table.rows;
    if (cache == nullptr) {
      state_rows += table.rows;
      total_elements += round_up<std::int64_t>(table.rows * table.width, 4);
    }
    total_width += table.width;
    max_width = std::max(max_width, table.width);
    access_width = std::min(access_width, table_access_width);
  }
};

struct SetAccess;

class SetLayout {
 public:
  /// A table on its own, with no features. Whoever uses it checks it.
  static SetLayout of_one(InMatrix table) { return of_given(table); }

  static SetLayout of_given(const GivenTable& table) {
    SetLayout layout;
    layout.facts_.add(table);
    layout.facts_.view.lone_table = layout.facts_.tables[0];
    layout.facts_.output_width = table.width;
    return layout;
  }

 protected:
  template <class Table>
  SetLayout(const std::vector<Table>& tables, const std::vector<Feature>& features) {
    require(!tables.empty() && !features.empty(), operation, "there are ", tables.size(),
            " tables and ", features.size(), " features, expected 1 or more of each");
    for (const Table& table : tables) {
      check_table(operation, join_text("table ", facts_.tables.size()).c_str(), table, false);
      facts_.add(table);
      note(table.rows, table.width);
    }
    for (const Feature& feature : features) add(feature);
    facts_.fingerprint |= 1U;
  }

 private:
  friend struct SetAccess;
  static constexpr Operation operation = Operation::table_set;

  SetLayout() = default;

  void note(std::int64_t first, std::int64_t second) {
    facts_.fingerprint = scramble(scramble(facts_.fingerprint + first) + second);
  }

  void add(Feature feature) {
    const int number = facts_.feature_count();
    require(feature.table >= 0 && feature.table < facts_.table_count(), operation, "feature ",
            number, " names table ", feature.table, ", but there are ", facts_.table_count());
    const std::int64_t width = facts_.tables[feature.table].matrix.width;
    const bool is_concat = feature.mode == Mode::concat;
    require(number == 0 || is_concat == facts_.has(Mode::concat), operation,
            "mode concat gives a row for each index, so all features have it or none");
    require(number == 0 || !is_concat || width == facts_.output_width, operation,
            "mode concat needs one width, but feature ", number, " has ", width, " and feature 0 ",
            facts_.output_width);
    const std::int64_t column = is_concat ? 0 : facts_.output_width;
    require(column + width <= 1 << 30, operation, "the features' widths add up to more than 2^30");
    facts_.features.push_back({feature.table, static_cast<std::int32_t>(column), feature.mode});
    facts_.output_width = column + width;
    facts_.modes |= 1U << static_cast<int>(feature.mode);
    note(feature.table, static_cast<int>(feature.mode));
  }

  SetFacts facts_;
};

struct SetAccess {
  static const SetFacts& of(const SetLayout& layout) { return layout.facts_; }
  static SetFacts& of(SetLayout& layout) { return layout.facts_; }

  static const SetFacts& on(Operation operation, const SetLayout& layout, bool on_gpu) {
    const SetFacts& set = layout.facts_;
    require(set.view.tables == nullptr || set.on_gpu == on_gpu, operation, "the tables are on the ",
            set.on_gpu ? "GPU" : "CPU", ", but this call runs on the ", on_gpu ? "GPU" : "CPU");
    for (const auto& cache : set.caches) {
      require(cache->on_gpu == on_gpu, operation, "a table's cache is on the ",
              cache->on_gpu ? "GPU" : "CPU", ", but this call runs on the ",
              on_gpu ? "GPU" : "CPU");
    }
    return set;
  }

  /// Of a lone table that has one.
  static Cache& cache_of(const SetLayout& layout) { return *layout.facts_.caches[0]; }
};

inline void check_apart(Operation operation, const Region& output, const SetFacts& set) {
  for (const TableInfo& table : set.tables) {
    check_apart(operation, output,
                set.is_quantized ? region("a table", as_quantized(table.matrix, set.quantization))
                                 : region("a table", table.matrix));
  }
  for (const auto& cache : set.caches) {
    check_apart(operation, output, region("a table's cache", cache->storage));
  }
}

template <class Rule>
std::int64_t state_floats(const Rule& rule, const SetFacts& set) {
  return rule.is_rowwise() ? set.state_rows : rule.planes() * set.total_elements;
}

}  // namespace detail
}  // namespace cuembed

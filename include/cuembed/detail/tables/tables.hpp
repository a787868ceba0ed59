// The tables of a call and the features that look them up. One table is a set of one.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "cuembed/detail/base/small_vector.hpp"
#include "cuembed/detail/engine/parts.hpp"
#include "cuembed/detail/engine/rounding.hpp"
#include "cuembed/detail/tables/views.hpp"

namespace cuembed {

/// One input of a model: the table that it looks up, by its index in the set, and how it pools.
struct Feature {
  int table;
  Mode mode;
};

/// For each table of a set, the index that is absent from its bags, if it has one. It may be empty.
using PaddingIndices = std::vector<std::optional<std::int64_t>>;

namespace detail {

/// A few pooling modes.
struct Modes {
  unsigned bits = 0;

  void add(Mode mode) { bits |= 1U << (static_cast<unsigned>(mode) % 32); }
  bool has(Mode mode) const { return ((bits >> static_cast<unsigned>(mode)) & 1U) != 0; }
};

/// The features whose tables have one format. Forward runs each such group with its own kernels.
struct FormatGroup {
  StorageFormat format;
  Modes modes;
  unsigned access_widths = 0;
};

struct Tables {
  /// A lone table with one feature. Nothing is checked here, since each call does that.
  explicit Tables(const Table& table, Mode mode = Mode::sum) {
    add(table);
    add({0, mode});
    view.lone_table = tables[0];
    list_dynamic(&table, 1);
  }

  /// A table set. Kernels can use it once `run_upload_set` has described it on their device.
  Tables(const std::vector<Table>& all, const std::vector<Feature>& their_features,
         const PaddingIndices& padding = {}) {
    require(!all.empty() && !their_features.empty(), Operation::table_set, "there are ", all.size(),
            " tables and ", their_features.size(), " features, expected 1 or more of each");
    for (const Table& table : all) {
      with_rows(table.matrix, table.format, [&](const auto& rows) {
        check_table(Operation::table_set, join_text("table ", tables.size()).c_str(), rows, false);
      });
      add(table);
      add_to_fingerprint(
          table.dynamic ? -static_cast<std::int64_t>(table.dynamic->serial) : table.matrix.rows,
          table.matrix.width);
    }
    list_dynamic(all.data(), table_count());
    require(padding.empty() || padding.size() == all.size(), Operation::table_set,
            "padding_idx has ", padding.size(), " entries, expected one for each of the ",
            all.size(), " tables");
    for (std::size_t i = 0; i < padding.size(); ++i) {
      tables[i].has_padding = padding[i].has_value();
      tables[i].padding = padding[i].value_or(0);
      has_padding = has_padding || tables[i].has_padding;
    }
    for (const Feature& feature : their_features) {
      check(feature);
      add(feature);
      add_to_fingerprint(feature.table, static_cast<int>(feature.mode));
    }
    fingerprint |= 1U;
  }

  /// A lone table of which a call needs only the shape.
  static Tables of_shape(std::int64_t rows, std::int64_t width, Mode mode = Mode::sum) {
    return Tables({nullptr, DType::float32, rows, width, width}, mode);
  }

  /// The same set and output, for batches whose features come in another order. Their feature
  /// number i is this set's `order[i]`, or is not looked up if that is -1.
  Tables reordered(const std::vector<int>& order) const {
    Tables result = *this;
    result.features = {};
    std::vector<int> named;
    for (const int number : order) {
      require(number >= -1 && number < feature_count(), Operation::table_set,
              "there is no feature ", number);
      result.features.push_back(number < 0 ? FeatureInfo{-1, 0, 0, 0, features[0].mode}
                                           : features[number]);
      result.add_to_fingerprint(number, 0);
      if (number >= 0) named.push_back(number);
    }
    std::sort(named.begin(), named.end());
    require(
        named.size() == features.size() && std::unique(named.begin(), named.end()) == named.end(),
        Operation::table_set, "the order must name each feature once");
    result.fingerprint |= 1U;
    result.is_reordered = true;
    return result;
  }

  /// These tables as an optimizer on the tables `owned` updates them. Table i is its table
  /// `members[i]`, with that one's rows, state and own step count, or is left out if that is -1.
  Tables for_update(const Tables& owned, const std::vector<int>& members) const {
    require(members.size() == tables.size(), Operation::step, "expected a member for each table");
    Tables result = *this;
    result.state_size = owned.state_size;
    result.caches.clear();
    for (int i = 0; i < table_count(); ++i) {
      TableInfo table{{nullptr, dtype, 0, 0, 0}, nullptr, 0, {}, 16, tables[i].format};
      if (members[i] >= 0) {
        table = owned.tables[members[i]];
        table.counter = members[i];
        require(table.matrix.rows == tables[i].matrix.rows &&
                    table.matrix.width == tables[i].matrix.width &&
                    table.format == tables[i].format && table.dynamic == tables[i].dynamic,
                Operation::step, "table ", i, " has another shape or type than the optimizer's");
        result.access_widths |= table.access_width;
      }
      table.first_row = tables[i].first_row;
      result.tables[i] = table;
      for (const auto& cache : owned.caches) {
        if (cache->on_device == table.cache) result.caches.push_back(cache);
      }
    }
    result.view.lone_table = result.tables[0];
    result.view.has_own_counters = true;
    return result;
  }

  /// Table number `i` alone, but without its cache.
  Tables only(int i) const {
    for (const DynamicMember& member : dynamic_members()) {
      if (member.number == i) return Tables({member.table, member.is_frozen});
    }
    return Tables(tables[i].matrix);
  }

  const std::vector<DynamicMember>& dynamic_members() const {
    static const std::vector<DynamicMember> none;
    return dynamic ? *dynamic : none;
  }

  /// Whether a dynamic table has grown since this was made or last followed it.
  bool is_outgrown() const { return layouts_ != sum_of_layouts(); }

  /// Takes the dynamic tables' new addresses and capacities. A set must then be uploaded again.
  void follow_growth() {
    std::vector<std::int64_t> rows(tables.size());
    for (int i = 0; i < table_count(); ++i) {
      rows[i] =
          (i + 1 < table_count() ? tables[i + 1].first_row : total_rows) - tables[i].first_row;
    }
    for (const auto& [table, number, is_frozen] : dynamic_members()) {
      if (!table->has_rows()) continue;
      rows[number] = table->capacity();
      if (!tables[number].is_blank()) tables[number].matrix = table->view.rows;
    }
    total_rows = 0;
    for (int i = 0; i < table_count(); ++i) {
      tables[i].first_row = total_rows;
      total_rows += rows[i];
      max_rows = std::max(max_rows, rows[i]);
    }
    view.lone_table = tables[0];
    layouts_ = sum_of_layouts();
  }

  bool is_set() const { return fingerprint != 0; }
  int table_count() const { return static_cast<int>(tables.size()); }
  int feature_count() const { return static_cast<int>(features.size()); }
  /// Whether the host can plan a set's pooling as it does a lone table's.
  bool has_one_pooled_feature() const { return feature_count() == 1 && mode() != Mode::concat; }
  /// The mode that decides what a batch may hold, and what its transpose keeps.
  Mode mode() const { return is_set() && modes.has(Mode::max) ? Mode::max : features[0].mode; }

  SmallVector<TableInfo> tables;
  SmallVector<FeatureInfo> features;
  SmallVector<FormatGroup> formats;
  std::vector<std::shared_ptr<Cache>> caches;
  /// Null if there are none. It keeps those that `for_update` leaves out, which still take up rows.
  DynamicMembers dynamic;
  /// For a caller that watches the dynamic tables' `Demand`, and repeats a lookup that found no
  /// room.
  bool is_quiet_when_full = false;
  TablesView view;
  bool on_gpu = false;

  Modes modes;
  /// The narrowest float type that holds the numbers of every table.
  DType dtype = DType::float32;
  bool has_quantized = false;
  bool is_reordered = false;
  /// Whether some table has a padding index of its own.
  bool has_padding = false;
  /// Whether the caller makes sure that the tables overlap no other array of a call and, for an
  /// update, not each other. With many tables, those checks would take much of the host's time.
  bool are_known_apart = false;
  unsigned access_widths = 0;
  StateSize state_size;
  std::int64_t total_rows = 0;
  std::int64_t max_rows = 0;
  std::int64_t total_width = 0;
  std::int64_t max_width = 0;
  std::int64_t output_columns = 0;
  /// The access width that all the features' columns in the output allow.
  int column_access_width = 16;
  /// The output's columns if gaps keep each feature aligned for the loads that its width allows.
  std::int64_t padded_columns = 0;
  /// The sum of the features' widths, each rounded up as the GPU reads a quantized row.
  std::int64_t quantized_columns = 0;
  /// A hash of a set's shapes and features, which tells whose a transpose is. 0 for a lone table.
  std::uint64_t fingerprint = 0;

 private:
  void add(const Table& table) {
    const InMatrix rows = table.matrix;
    const int access = with_rows(rows, table.format, [](const auto& m) { return access_width(m); });
    dtype = common_type(tables.size() == 0 ? table.format.dtype : dtype, table.format.dtype);
    tables.push_back({as_writable(rows), table.cache ? table.cache->on_device : nullptr, total_rows,
                      state_size, access, table.format});
    if (table.cache) caches.push_back(table.cache);
    if (!table.cache && !table.dynamic) state_size = state_size.plus(rows);
    has_quantized = has_quantized || table.format.is_quantized;
    access_widths |= access;
    total_rows += rows.rows;
    max_rows = std::max(max_rows, rows.rows);
    total_width += rows.width;
    max_width = std::max(max_width, rows.width);
  }

  void list_dynamic(const Table* all, int count) {
    std::vector<DynamicMember> members;
    std::vector<const Dynamic*> named;
    for (int i = 0; i < count; ++i) {
      if (!all[i].dynamic) continue;
      tables[i].dynamic = all[i].dynamic->on_device;
      tables[i].is_frozen = all[i].is_frozen;
      members.push_back({all[i].dynamic, i, all[i].is_frozen});
      named.push_back(all[i].dynamic.get());
    }
    if (members.empty()) return;
    std::sort(named.begin(), named.end());
    require(std::unique(named.begin(), named.end()) == named.end(), Operation::table_set,
            "a dynamic table is listed twice; list it once, and let several features name it");
    dynamic = std::make_shared<const std::vector<DynamicMember>>(std::move(members));
    view.lone_table = tables[0];
    layouts_ = sum_of_layouts();
  }

  std::uint64_t sum_of_layouts() const {
    std::uint64_t sum = 0;
    if (!dynamic) return sum;
    for (const DynamicMember& member : *dynamic) sum += member.table->layout;
    return sum;
  }

  void check(Feature feature) const {
    constexpr Operation operation = Operation::table_set;
    const int number = feature_count();
    require(feature.table >= 0 && feature.table < table_count(), operation, "feature ", number,
            " names table ", feature.table, ", but there are ", table_count());
    check_mode(operation, feature.mode);
    const std::int64_t width = tables[feature.table].matrix.width;
    const bool is_concat = feature.mode == Mode::concat;
    require(number == 0 || is_concat == modes.has(Mode::concat), operation,
            "mode concat gives a row for each index, so all features have it or none");
    require(number == 0 || !is_concat || width == output_columns, operation,
            "mode concat needs one width, but feature ", number, " has ", width, " and feature 0 ",
            output_columns);
    require(is_concat || output_columns + width <= 1 << 30, operation,
            "the features' widths add up to more than 2^30");
  }

  void add(Feature feature) {
    const TableInfo& table = tables[feature.table];
    const std::int64_t width = table.matrix.width;
    const auto access = static_cast<int>(widest_access(static_cast<std::size_t>(width)));
    const std::int64_t alignment = std::min(access, 8);
    // Under concat the features share their columns, and take rows of their own.
    if (feature.mode == Mode::concat) output_columns = padded_end_ = 0;
    const std::int64_t padded_column = round_up(padded_end_, alignment);
    features.push_back({feature.table, static_cast<std::int32_t>(output_columns),
                        static_cast<std::int32_t>(padded_column), feature_count(), feature.mode});
    output_columns += width;
    quantized_columns += round_up<std::int64_t>(width, lane_codes);
    padded_end_ = padded_column + width;
    most_alignment_ = std::max(most_alignment_, alignment);
    padded_columns = round_up(padded_end_, most_alignment_);
    column_access_width = std::min(column_access_width, access);
    modes.add(feature.mode);

    std::size_t group = 0;
    while (group < formats.size() && !(formats[group].format == table.format)) ++group;
    if (group == formats.size()) formats.push_back({table.format, {}, 0});
    formats[group].modes.add(feature.mode);
    formats[group].access_widths |= table.access_width;
  }

  void add_to_fingerprint(std::int64_t first, std::int64_t second) {
    fingerprint = scramble(scramble(fingerprint + first) + second);
  }

  std::uint64_t layouts_ = 0;
  std::int64_t padded_end_ = 0;
  std::int64_t most_alignment_ = 1;
};

AnyTraits traits_for(const Tables&);

// NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): callers pass their own argument.
inline const Tables& as_tables(const Tables& tables) { return tables; }
inline Tables as_tables(const Table& table) { return Tables(table); }

inline void check_device(Operation operation, const Tables& tables, bool on_gpu) {
  if (tables.view.is_set()) check_device(operation, "the tables are", tables.on_gpu, on_gpu);
  for (const auto& cache : tables.caches) {
    check_device(operation, "a table's cache is", cache->on_gpu, on_gpu);
  }
  if (!tables.dynamic) return;
  for (const DynamicMember& member : *tables.dynamic) {
    check_device(operation, "a dynamic table is", member.table->on_gpu, on_gpu);
  }
  require(!tables.is_outgrown(), operation,
          "a dynamic table has grown since the set was made: make the set again");
}

/// For a call that reads the tables' rows. A set's tables were checked when it was made.
inline void check_tables(Operation operation, const Tables& tables, bool on_gpu) {
  check_device(operation, tables, on_gpu);
  if (tables.is_set()) return;
  with_rows(tables.tables[0].matrix, tables.tables[0].format,
            [&](const auto& rows) { check_table(operation, "table", rows, on_gpu); });
}

inline void check_apart(Operation operation, const Region& output, const Tables& tables) {
  if (tables.are_known_apart) return;
  for (const TableInfo& table : tables.tables) {
    with_rows(table.matrix, table.format, [&](const auto& rows) {
      check_apart(operation, output, region(tables.is_set() ? "a table" : "table", rows));
    });
  }
  for (const auto& cache : tables.caches) {
    check_apart(operation, output, region("a table's cache", cache->storage));
  }
}

/// The features of one format as the parts of a forward.
inline PartsShape feature_parts(const Tables& tables, const FormatGroup& group,
                                std::int64_t items) {
  if (group.format.is_quantized) {
    return {tables.feature_count(),
            tables.quantized_columns,
            round_up<std::int64_t>(tables.max_width, lane_codes),
            size_of(planned_dtype),
            items,
            lane_codes,
            lane_codes,
            true};
  }
  const int copies = tables.modes.has(Mode::concat) ? tables.feature_count() : 1;
  return {tables.feature_count(),
          tables.output_columns * copies,
          tables.max_width,
          size_of(group.format.dtype),
          items,
          group.access_widths,
          tables.column_access_width};
}

/// The tables as the parts of a backward or an update, whose gradient has the type `gradient`.
inline PartsShape table_parts(const Tables& tables, DType gradient, std::int64_t entries) {
  return {
      tables.table_count(), tables.total_width,        tables.max_width, size_of(gradient), entries,
      tables.access_widths, tables.column_access_width};
}

}  // namespace detail
}  // namespace cuembed

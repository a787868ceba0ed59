// A batch for a set of tables.
#pragma once

#include "cuembed/detail/engine/transposed.hpp"
#include "cuembed/detail/tables/set/layout.hpp"

namespace cuembed::detail {

struct SetLookups {
  /// The bags of all features. It knows no table, so its indices are checked feature by feature.
  Lookups all;
  SetView set;
  std::int32_t batch;
  bool is_concat;
  /// The indices of cached tables are then those of their windows.
  bool is_windowed = false;

  std::int64_t output_rows() const { return is_concat ? all.nnz : batch; }
  std::int64_t items() const { return std::int64_t{all.nnz} + (is_concat ? all.nnz : all.batch); }

  CUEMBED_HD TableInfo table_of(int feature) const {
    TableInfo table = set.tables[set.features[feature].table];
    if (is_windowed && table.cache != nullptr) table.matrix = table.cache->window;
    return table;
  }

  /// One feature's bags, which must be in order. Under concat each index is a bag.
  CUEMBED_HD Lookups of(int feature) const {
    const std::int32_t first_bag = feature * batch;
    Lookups own = all;
    own.feature = feature;
    own.num_rows = table_of(feature).matrix.rows;
    own.batch = batch;
    own.partial = true;
    own.first_position = all.begin_of(first_bag);
    if (is_concat) {
      own.layout = Layout::fixed;
      own.hotness = 1;
      own.batch = larger(all.begin_of(first_bag + batch) - own.first_position, 0);
    } else if (all.layout == Layout::csr) {
      own.offsets_or_ids = all.offsets_or_ids.from(first_bag);
    }
    return own;
  }

  /// The feature of a covered position.
  CUEMBED_HD int feature_of(std::int32_t position) const {
    if (all.layout != Layout::csr) return all.bag_of(position) / batch;
    return last_where(set.feature_count, [&](int feature) {
      return all.offsets_or_ids[std::int64_t{feature} * batch] <= position;
    });
  }

  /// The batch as one of a single table, with `keys` for indices: the rows of all the tables laid
  /// end to end, or -1. `bags` is `all`, or that in order.
  Lookups with_keys(const Lookups& bags, InIntegers keys, std::int64_t total_rows) const {
    Lookups keyed = bags;
    keyed.indices = keys;
    keyed.num_rows = total_rows;
    keyed.padding = -1;
    keyed.has_padding = true;
    if (is_concat) {
      keyed.layout = Layout::fixed;
      keyed.offsets_or_ids = nullptr;
      keyed.batch = keyed.nnz;
      keyed.hotness = 1;
      keyed.partial = false;
    }
    return keyed;
  }
};

inline SetLookups make_set_lookups(Operation operation, const SetFacts& set, const Bags& bags) {
  const bool is_concat = set.has(Mode::concat);
  const Lookups all = make_lookups(operation, bags, set.has(Mode::max) ? Mode::max : Mode::sum, 0);
  require(all.batch % set.feature_count() == 0, operation, "there are ", all.batch,
          " bags, which is no multiple of the ", set.feature_count(), " features");
  require(!is_concat || all.layout != Layout::coo, operation,
          "mode concat pools nothing, so it takes no bag_ids");
  return {all, set.view, all.batch / set.feature_count(), is_concat};
}

inline SetLookups lone_lookups(const SetFacts& lone_table, const Lookups& lookups) {
  return {lookups, lone_table.view, lookups.batch, false};
}

template <class Memory>
OutIntegers take_keys(Memory& memory, std::int64_t count, std::int64_t total_rows) {
  if (total_rows > INT32_MAX) return memory.template take<std::int64_t>(count);
  return memory.template take<std::int32_t>(count);
}

inline std::int64_t output_rows(const SetLayout& layout, const Bags& bags) {
  return make_set_lookups(Operation::forward, SetAccess::of(layout), bags).output_rows();
}

inline TransposeShape transpose_shape(const SetFacts& set, const SetLookups& lookups) {
  return {set.has(Mode::max) ? Mode::max : set.features[0].mode,
          set.has(Mode::mean),
          lookups.output_rows(),
          set.output_width,
          set.table_count(),
          set.fingerprint};
}

inline std::size_t set_transposed_bytes(const SetLayout& layout, const Bags& bags) {
  const SetFacts& set = SetAccess::of(layout);
  const SetLookups lookups = make_set_lookups(Operation::transpose, set, bags);
  Arena arena;
  lay_out_transposed(arena, lookups.all, transpose_shape(set, lookups));
  return arena.bytes_needed();
}

}  // namespace cuembed::detail

// A batch together with the tables that it looks up.
#pragma once

#include "cuembed/detail/engine/transposed.hpp"
#include "cuembed/detail/tables/tables.hpp"

namespace cuembed::detail {

/// What one index of a batch names.
struct Entry {
  std::int64_t row = absent_row;
  /// -1 for a lone table.
  int feature = -1;
  TableInfo table = {};
};

struct TableLookups {
  /// The bags of all features. For a set its `num_rows` means nothing, since each feature has its
  /// own table.
  Lookups all;
  TablesView tables;
  /// The bags of one feature.
  std::int32_t batch;
  /// Only for a set. A lone table's concat is already described as fixed bags of one index.
  bool is_concat;
  /// Whether the indices of cached tables have been replaced by rows of their combined views.
  bool is_resolved = false;
  /// Whether a pass has replaced the indices, and made the tables' own padding `absent_row`.
  bool has_new_indices = false;

  /// The same batch with the rows that such a pass has found.
  TableLookups with_rows(InIntegers rows) const {
    TableLookups resolved = *this;
    resolved.all = all.with_indices(rows);
    resolved.has_new_indices = true;
    return resolved;
  }

  std::int64_t output_rows() const { return is_concat ? all.nnz : batch; }
  std::int64_t items() const { return std::int64_t{all.nnz} + (is_concat ? all.nnz : all.batch); }

  /// Whether the set looks this feature of the batch up.
  CUEMBED_HD bool takes(int feature) const { return tables.features[feature].table >= 0; }

  /// The table of a set's feature, or a blank one.
  CUEMBED_HD TableInfo table_of(int feature) const {
    if (!takes(feature)) return {};
    TableInfo table = tables.tables[tables.features[feature].table];
    if (is_resolved && table.cache != nullptr) table.matrix = table.cache->combined;
    return table;
  }

  /// `bags` as those of the set's feature `number`, which looks `table` up.
  CUEMBED_HD static Lookups with_table(Lookups bags, const TableInfo& table, int number) {
    bags.feature = number;
    bags.num_rows = table.matrix.rows;
    // A resolved batch has a padding of its own, which already stands for the table's.
    if (!bags.has_padding) {
      bags.has_padding = table.has_padding;
      bags.padding = table.padding;
    }
    return bags;
  }

  /// The bags of a set's feature, which must be in bag order. Under concat each index is a bag.
  CUEMBED_HD Lookups of(int feature) const {
    const std::int32_t first_bag = feature * batch;
    Lookups own = with_table(all, table_of(feature), tables.features[feature].number);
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

  /// Reads and checks the index at `position`, and reports it if it is bad.
  template <class Report>
  CUEMBED_HD Entry entry(std::int32_t position, const Report& report) const {
    const std::int64_t index = all.indices[position];
    if (!all.covers(position) || all.is_padding(index)) return {};
    const int feature = tables.is_set() ? feature_of(position) : -1;
    if (feature >= 0 && !takes(feature)) return {};
    const TableInfo table = feature < 0 ? tables.lone_table : table_of(feature);
    if (table.has_padding && index == table.padding && !has_new_indices) return {};
    if (index >= 0 && index < table.matrix.rows) return {index, feature, table};
    const int number = feature < 0 ? -1 : tables.features[feature].number;
    report(Fault{FaultKind::index, index, position, table.matrix.rows, number});
    return {bad_row, feature, table};
  }

  /// The row of the output that an entry in a bag adds to.
  CUEMBED_HD std::int32_t output_row_of(std::int32_t position) const {
    return is_concat ? position : all.bag_of(position) % batch;
  }

  /// A set's batch as that of one table, which is all its tables laid end to end. `keys` are the
  /// entries' rows in that table. `bags` is `all`, or `all` in bag order.
  Lookups with_keys(const Lookups& bags, InIntegers keys, std::int64_t total_rows) const {
    Lookups keyed = bags.with_indices(keys);
    keyed.num_rows = total_rows;
    if (is_concat) {
      keyed.layout = Layout::fixed;
      keyed.offsets_or_ids = nullptr;
      keyed.batch = keyed.nnz;
      keyed.hotness = 1;
      keyed.partial = false;
    }
    return keyed;
  }

  CUEMBED_HD int feature_of(std::int32_t position) const {
    if (all.layout != Layout::csr) return all.bag_of(position) / batch;
    return last_where(tables.feature_count, [&](int feature) {
      return all.offsets_or_ids[std::int64_t{feature} * batch] <= position;
    });
  }
};

/// Checks what the host can know of a batch for these tables.
inline TableLookups make_lookups(Operation operation, const Tables& tables, const Bags& bags) {
  const bool is_concat = tables.is_set() && tables.mode() == Mode::concat;
  const Lookups all =
      make_lookups(operation, bags, is_concat ? Mode::sum : tables.mode(), tables.total_rows);
  const int features = tables.feature_count();
  require(all.batch % features == 0, operation, "there are ", all.batch,
          " bags, which is no multiple of the ", features, " features");
  require(!tables.is_set() || !all.omits_last_offset, operation,
          "a set takes all the offsets, not omits_last_offset");
  // A transpose reads its entries with `entry`, which can skip both.
  require(!tables.has_padding || !all.has_padding || operation == Operation::transpose, operation,
          "the set's tables have their own padding_idx, so the call takes none");
  require(!is_concat || all.layout != Layout::coo, operation,
          "mode concat pools nothing, so it takes no bag_ids");
  return {all, tables.view, all.batch / features, is_concat};
}

template <class Memory>
OutIntegers take_keys(Memory& memory, std::int64_t count, std::int64_t total_rows) {
  if (total_rows > INT32_MAX) return memory.template take<std::int64_t>(count);
  return memory.template take<std::int32_t>(count);
}

inline TransposeShape transpose_shape(const Tables& tables, std::int64_t output_rows) {
  return {tables.mode(),
          tables.modes.has(Mode::mean),
          output_rows,
          tables.padded_columns,
          tables.is_set() ? tables.table_count() : 0,
          tables.fingerprint,
          tables.dynamic};
}

/// Whether `t` was made for tables of this many rows or, if some are dynamic, before those grew.
inline bool has_rows_of(const Transposed& t, const Tables& tables) {
  return TransposedAccess::shape(t).dynamic ? t.num_rows() <= tables.total_rows
                                            : t.num_rows() == tables.total_rows;
}

/// It is null for an empty list. A lone table has no fingerprint, so this tells whose a transpose
/// is.
inline const Dynamic* first_table(const DynamicMembers& members) {
  return members ? members->front().table.get() : nullptr;
}

/// Lays out the transpose of a batch in `storage`, without filling it in.
inline Transposed make_transposed(Operation operation, const Tables& tables,
                                  const TableLookups& lookups, Buffer storage, bool on_gpu) {
  check_apart(operation, region("storage", storage), lookups.all);
  return TransposedAccess::make(operation, lookups.all,
                                transpose_shape(tables, lookups.output_rows()), storage, on_gpu);
}

}  // namespace cuembed::detail

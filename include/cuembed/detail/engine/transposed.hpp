// The transpose of a batch of bags: its entries sorted by table row.
#pragma once

#include <bitset>
#include <cstdint>
#include <memory>
#include <vector>

#include "cuembed/detail/base/arena.hpp"

namespace cuembed {

/// What a transpose found. It lives on the transpose's device.
struct TransposeSummary {
  /// The entries that take part: not padding, not bad, and inside a bag.
  std::int32_t entries;
  /// The distinct rows among them, which is the row count of the compressed gradient.
  std::int32_t distinct_rows;
  /// Not 0 if the input held a bad index, offset or bag id.
  std::int32_t faulty;
};

/// A gradient of the named rows only. `values.rows` is its capacity.
struct CompressedGrad {
  /// Ascending and distinct, then -1 up to the capacity.
  OutIntegers rows;
  /// Zeros past the count.
  OutMatrix values;
  /// Optional: one number, the rows in use.
  OutIntegers count = nullptr;
  /// Optional: one number, not 0 if the input was bad or the capacity too small.
  std::int32_t* faulty = nullptr;
};

/// What precedes a table in the transpose of a set: entries, and distinct rows.
struct TableStart {
  std::int32_t entries_before;
  std::int32_t rows_before;
};

namespace detail {

CUEMBED_HD int count_bits(std::uint32_t bits) {
#if defined(__CUDA_ARCH__)
  return __popc(bits);
#else
  return static_cast<int>(std::bitset<32>(bits).count());
#endif
}

/// Describes 32 consecutive sorted entries. A run is all the entries of one row.
struct alignas(8) RunWord {
  std::uint32_t ends;         // bit i: entry i is the last of its run
  std::uint32_t runs_before;  // runs that end in earlier words

  CUEMBED_HD bool ends_run(int bit) const { return ((ends >> bit) & 1U) != 0; }

  /// The number of an entry's run, which is its row's slot in a compressed gradient.
  CUEMBED_HD std::uint32_t run_of(int bit) const {
    return runs_before + count_bits(ends & ((1U << bit) - 1U));
  }
};

/// The entries and runs of one table within a set's transpose. A negative count stands for those of
/// the whole transpose, which only the device knows.
struct TableRuns {
  std::uint32_t first_row = 0;
  std::int32_t first_entry = 0;
  std::int32_t first_run = 0;
  std::int32_t entries = -1;
  std::int32_t distinct_rows = -1;
};

struct DynamicView;
struct DynamicMember;

/// A set shares this list with its transposes, which so keep the tables alive.
using DynamicMembers = std::shared_ptr<const std::vector<DynamicMember>>;

/// How a table stood when a transpose was made. See tables/dynamic/transposes.hpp.
struct TableStamp {
  /// Null for a table that is not dynamic.
  const DynamicView* table;
  std::uint32_t first_row;
  std::uint32_t turnover;
  /// The period in which the lookup pinned its rows, and whether they are to be pinned at all.
  std::uint32_t pinned_in;
  bool pins;
};

/// The arrays of a `Transposed`, as kernels see them. Those with a number for each entry hold
/// `summary->entries` of them.
struct TransposedView {
  TransposeSummary* summary = nullptr;
  std::uint32_t* rows = nullptr;
  std::uint32_t* bags = nullptr;
  RunWord* words = nullptr;
  OutFloats weights;                   // as given; float64 if they were, else float32
  double* totals = nullptr;            // mean: each bag's divisor
  std::int32_t* positions = nullptr;   // max: where each entry was in the input
  std::int32_t* winners = nullptr;     // max: the winning position of each output element
  TableStart* table_starts = nullptr;  // a set: one for each table, and one after the last
  TableStamp* stamps = nullptr;        // with a dynamic table: one for each table
  std::int32_t nnz = 0;
  /// Optional: one number that multiplies every weight, and so the whole gradient.
  const double* factor = nullptr;

  CUEMBED_HD TableRuns of_table(int table, std::int64_t first_row) const {
    if (table_starts == nullptr) return {};
    const TableStart from = table_starts[table];
    const TableStart to = table_starts[table + 1];
    return {static_cast<std::uint32_t>(first_row), from.entries_before, from.rows_before,
            to.entries_before - from.entries_before, to.rows_before - from.rows_before};
  }

  CUEMBED_HD bool ends_run(std::int32_t entry) const {
    return words[entry / 32].ends_run(entry % 32);
  }

  CUEMBED_HD std::uint32_t run_of(std::int32_t entry) const {
    return words[entry / 32].run_of(entry % 32);
  }

  /// False for the entries of a mean whose weights add up to zero.
  CUEMBED_HD bool passes_gradient(std::uint32_t bag) const {
    return totals == nullptr || totals[bag] != 0;
  }

  template <class Weight>
  CUEMBED_HD Weight scaled_weight(std::int32_t entry) const {
    const Weight given = weights ? weights.get<Weight>(entry) : Weight{1};
    return factor != nullptr ? given * static_cast<Weight>(*factor) : given;
  }

  /// What the output gradient of `bag` is multiplied by on its way to the entry's row.
  template <class Weight>
  CUEMBED_HD Weight weight(std::int32_t entry, std::uint32_t bag) const {
    const auto given = scaled_weight<Weight>(entry);
    return totals != nullptr ? given / static_cast<Weight>(totals[bag]) : given;
  }
};

/// What a transpose remembers of its forward, to size its arrays and to check later calls.
struct TransposeShape {
  Mode mode = Mode::sum;
  bool has_means = false;
  std::int64_t output_rows = 0;
  /// The width of the winners, under max.
  std::int64_t winner_columns = 0;
  /// These two are 0 for a lone table.
  int tables = 0;
  std::uint64_t fingerprint = 0;
  /// Null if no table is dynamic.
  DynamicMembers dynamic{};
};

inline void check_sortable(Operation operation, std::int64_t num_rows) {
  require(num_rows < UINT32_MAX, operation, "a transpose takes fewer than 2^32 - 1 rows, got ",
          num_rows);
}

template <class Memory>
TransposedView lay_out_transposed(Memory& arena, const Lookups& lookups,
                                  const TransposeShape& shape) {
  const std::int64_t nnz = lookups.nnz;
  TransposedView transposed;
  transposed.nnz = lookups.nnz;
  // A lone table's stamp fits in the summary's alignment, so the size needs no table.
  struct Head {
    TransposeSummary summary;
    TableStamp stamp;
  };
  static_assert(sizeof(Head) <= Arena::alignment);
  if (Head* const head = arena.template take<Head>(1)) {
    transposed.summary = &head->summary;
    if (shape.dynamic) transposed.stamps = &head->stamp;
  }
  if (shape.dynamic && shape.tables > 1)
    transposed.stamps = arena.template take<TableStamp>(shape.tables);
  transposed.rows = arena.template take<std::uint32_t>(nnz);
  transposed.bags = arena.template take<std::uint32_t>(nnz);
  transposed.words = arena.template take<RunWord>(ceil_div<std::int64_t>(nnz, 32));
  if (lookups.weights) {
    transposed.weights = lookups.weights.dtype == DType::float64
                             ? OutFloats(arena.template take<double>(nnz))
                             : OutFloats(arena.template take<float>(nnz));
  }
  if (shape.has_means) transposed.totals = arena.template take<double>(lookups.batch);
  if (shape.tables > 0) transposed.table_starts = arena.template take<TableStart>(shape.tables + 1);
  if (shape.mode == Mode::max) {
    transposed.positions = arena.template take<std::int32_t>(nnz);
    transposed.winners =
        arena.template take<std::int32_t>(shape.output_rows * shape.winner_columns);
  }
  return transposed;
}

/// Runs as the segments of a backward pass. A segment's number is its row or, with `compressed`,
/// its slot; the engine then also fills in the rest of `grad` and skips slots past its capacity.
struct RunSegments {
  TransposedView transposed;
  bool compressed = false;
  CompressedGrad grad;
  /// Rows and slots are numbered from the start of this table.
  TableRuns table = {};
  /// With this, a segment's number is that of its last entry, and not its row or slot.
  bool numbers_by_entry = false;

  CUEMBED_HD std::int32_t entries() const {
    return table.entries >= 0 ? table.entries : transposed.summary->entries;
  }
  CUEMBED_HD std::int32_t distinct_rows() const {
    return table.distinct_rows >= 0 ? table.distinct_rows : transposed.summary->distinct_rows;
  }

  /// Writes the count and the mark of a compressed gradient, and returns its fault, if any.
  CUEMBED_HD Fault summarize() const {
    const std::int64_t distinct = distinct_rows();
    const bool fits = distinct <= grad.values.rows;
    if (grad.count) grad.count.set(0, fits ? distinct : grad.values.rows);
    if (grad.faulty != nullptr) *grad.faulty = transposed.summary->faulty != 0 || !fits ? 1 : 0;
    return fits ? Fault{} : Fault{FaultKind::capacity, distinct, 0, grad.values.rows};
  }
};

struct TransposedAccess;

}  // namespace detail

/// A batch sorted by table row, for any number of backward calls. It points into the storage that
/// it was given, and never rereads the bags.
class Transposed {
 public:
  std::int64_t num_rows() const { return num_rows_; }
  /// The rows of the forward's output, and so of its gradient.
  std::int64_t output_rows() const { return shape_.output_rows; }
  /// The indices of the batch, absent ones included.
  std::int64_t nnz() const { return view_.nnz; }
  /// For a set, `Mode::max` if any feature has it, and otherwise the first one's.
  Mode mode() const { return shape_.mode; }
  /// This points to the transpose's device, so read it only after the transpose has run.
  const TransposeSummary* summary() const { return view_.summary; }
  /// For a set, this points to one for each table and one after the last, on the same device. For a
  /// lone table it is null.
  const TableStart* table_starts() const { return view_.table_starts; }

 private:
  friend struct detail::TransposedAccess;

  detail::TransposedView view_;
  std::int64_t num_rows_ = 0;
  detail::TransposeShape shape_;
  Buffer storage_;
  bool on_gpu_ = false;
};

namespace detail {

struct TransposedAccess {
  static Transposed make(Operation operation, const Lookups& lookups, const TransposeShape& shape,
                         Buffer storage, bool on_gpu) {
    check_sortable(operation, lookups.num_rows);
    Arena arena(storage.data);
    Transposed t;
    t.view_ = lay_out_transposed(arena, lookups, shape);
    check_storage(operation, storage, arena, "the transpose");
    t.num_rows_ = lookups.num_rows;
    t.shape_ = shape;
    t.storage_ = storage;
    t.on_gpu_ = on_gpu;
    return t;
  }

  static const TransposedView& view(Operation operation, const Transposed& t, bool on_gpu) {
    require(t.view_.summary != nullptr, operation, "t is empty: get one from transpose");
    check_device(operation, "t was made", t.on_gpu_, on_gpu);
    return t.view_;
  }

  static Transposed scaled(Transposed t, const double* factor) {
    t.view_.factor = factor;
    return t;
  }

  static Transposed with_bags(Transposed t, std::uint32_t* bags) {
    t.view_.bags = bags;
    return t;
  }

  static const TransposeShape& shape(const Transposed& t) { return t.shape_; }
  static bool has_weights(const Transposed& t) {
    return t.view_.weights || t.view_.factor != nullptr;
  }
  static Buffer storage(const Transposed& t) { return t.storage_; }
};

}  // namespace detail
}  // namespace cuembed

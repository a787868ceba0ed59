// The transpose of a batch of bags: its entries sorted by table row.
#pragma once

#include <bitset>
#include <cstdint>

#include "cuembed/core/arena.hpp"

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

/// The arrays of a transpose. Those with a number for each entry hold `summary->entries` of them.
struct Runs {
  TransposeSummary* summary = nullptr;
  std::uint32_t* rows = nullptr;
  std::uint32_t* bags = nullptr;
  RunWord* words = nullptr;
  OutFloats weights;                  // as given; float64 if they were, else float32
  double* totals = nullptr;           // mean: each bag's divisor
  std::int32_t* positions = nullptr;  // max: where each entry was in the input
  std::int32_t* winners = nullptr;    // max: the winning position of each output element
  std::int32_t nnz = 0;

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

  /// What the output gradient of `bag` is multiplied by on its way to the entry's row.
  template <class Weight>
  CUEMBED_HD Weight weight(std::int32_t entry, std::uint32_t bag) const {
    const Weight given = weights ? weights.get<Weight>(entry) : Weight{1};
    return totals != nullptr ? given / static_cast<Weight>(totals[bag]) : given;
  }
};

inline Runs lay_out_runs(Arena& arena, const Lookups& lookups, Mode mode, std::int64_t width) {
  const std::int64_t nnz = lookups.nnz;
  Runs runs;
  runs.nnz = lookups.nnz;
  runs.summary = arena.take<TransposeSummary>(1);
  runs.rows = arena.take<std::uint32_t>(nnz);
  runs.bags = arena.take<std::uint32_t>(nnz);
  runs.words = arena.take<RunWord>(ceil_div<std::int64_t>(nnz, 32));
  if (lookups.weights) {
    runs.weights = lookups.weights.dtype == DType::float64 ? OutFloats(arena.take<double>(nnz))
                                                           : OutFloats(arena.take<float>(nnz));
  }
  if (mode == Mode::mean) runs.totals = arena.take<double>(lookups.batch);
  if (mode == Mode::max) {
    runs.positions = arena.take<std::int32_t>(nnz);
    runs.winners = arena.take<std::int32_t>(lookups.batch * width);
  }
  return runs;
}

/// Runs as the segments of a backward pass. A segment's number is its row or, with `compressed`,
/// its slot; the engine then also fills in the rest of `grad` and skips slots past its capacity.
struct RunSegments {
  Runs runs;
  bool compressed = false;
  CompressedGrad grad;

  /// Writes the count and the mark of a compressed gradient, and returns its fault, if any.
  CUEMBED_HD Fault summarize() const {
    const std::int64_t distinct = runs.summary->distinct_rows;
    const bool fits = distinct <= grad.values.rows;
    if (grad.count) grad.count.set(0, fits ? distinct : grad.values.rows);
    if (grad.faulty != nullptr) *grad.faulty = runs.summary->faulty != 0 || !fits ? 1 : 0;
    return fits ? Fault{} : Fault{FaultKind::capacity, distinct, 0, grad.values.rows};
  }
};

struct TransposedAccess;

}  // namespace detail

/// A snapshot of a batch, for any number of backward calls. It points into the storage it was given
/// and never rereads the bags.
class Transposed {
 public:
  std::int64_t num_rows() const { return num_rows_; }
  /// The rows of the forward's output, and so of its gradient.
  std::int64_t output_rows() const { return output_rows_; }
  /// The indices of the batch, absent ones included.
  std::int64_t nnz() const { return runs_.nnz; }
  Mode mode() const { return mode_; }
  /// On the transpose's device; read it once that has run.
  const TransposeSummary* summary() const { return runs_.summary; }

 private:
  friend struct detail::TransposedAccess;

  detail::Runs runs_;
  std::int64_t num_rows_ = 0;
  std::int64_t output_rows_ = 0;
  std::int64_t winners_width_ = 0;
  Buffer storage_;
  Mode mode_ = Mode::sum;
  bool on_gpu_ = false;
};

namespace detail {

struct TransposedAccess {
  static Transposed make(Operation operation, const Lookups& lookups, Mode mode, std::int64_t width,
                         Buffer storage, bool on_gpu) {
    require(lookups.num_rows < UINT32_MAX, operation,
            "a transpose takes fewer than 2^32 - 1 rows, got ", lookups.num_rows);
    Arena arena(storage.data);
    Transposed t;
    t.runs_ = lay_out_runs(arena, lookups, mode, width);
    require(storage.data != nullptr && storage.bytes >= arena.bytes_needed(), operation,
            "storage has ", storage.bytes, " bytes, but the transpose needs ",
            arena.bytes_needed());
    t.num_rows_ = lookups.num_rows;
    t.output_rows_ = lookups.batch;
    t.winners_width_ = width;
    t.storage_ = storage;
    t.mode_ = mode;
    t.on_gpu_ = on_gpu;
    return t;
  }

  static const Runs& runs(Operation operation, const Transposed& t, bool on_gpu) {
    require(t.runs_.summary != nullptr, operation, "t is empty: get one from transpose");
    require(t.on_gpu_ == on_gpu, operation, "t was made on the ", t.on_gpu_ ? "GPU" : "CPU",
            ", but this call runs on the ", on_gpu ? "GPU" : "CPU");
    return t.runs_;
  }

  static std::int64_t winners_width(const Transposed& t) { return t.winners_width_; }
  static Buffer storage(const Transposed& t) { return t.storage_; }
};

}  // namespace detail
}  // namespace cuembed

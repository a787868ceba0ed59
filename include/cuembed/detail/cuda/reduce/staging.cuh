// What the by-segment and by-chunk schedules share. A warp's lanes read and check different
// items and stage them in shared memory, so that this work is done once for a row, not in each of
// its lanes. A lane group then loads its items' rows, several at a time.
#pragma once

#include <utility>

#include "cuembed/detail/cuda/reduce/plan.hpp"
#include "cuembed/detail/cuda/runtime/context.cuh"
#include "cuembed/detail/cuda/runtime/warp.cuh"
#include "cuembed/detail/optim/registry.hpp"
#include "cuembed/detail/optim/update_rows.hpp"

namespace cuembed::detail::cuda {

/// A lane's items, before they are staged.
template <class Weight, int count>
struct LaneEntries {
  vec<std::int64_t, count> id;  // negative: no row
  vec<std::int32_t, count> position;
  vec<Weight, count> weight;
};

/// Fills in the rows and weights of the entries' positions, whose `indices` have been read, and
/// reports bad ones.
template <class Weight, int count>
__device__ __forceinline__ void check_entries(const Lookups& lookups, const Reporter& report,
                                              const vec<std::int64_t, count>& indices,
                                              LaneEntries<Weight, count>& entries) {
  entries.weight = gather_weights<Weight>(lookups.weights, entries.position);
  // With copies of these, the compiler needs no branch to guard their loads.
  const bool has_padding = lookups.has_padding;
  const std::int64_t padding = lookups.padding;
  const auto rows = static_cast<std::uint64_t>(lookups.num_rows);
  int bad = -1;
  CUEMBED_UNROLL
  for (int j = count - 1; j >= 0; --j) {
    const int wanted = has_padding && indices[j] == padding ? -1 : entries.position[j];
    const bool is_inside = static_cast<std::uint64_t>(indices[j]) < rows;
    entries.id[j] = wanted >= 0 && is_inside ? indices[j] : -1;
    bad = static_cast<int>(min(bad + 0U, is_inside ? ~0U : wanted + 0U));
  }
  if (bad >= 0) report(lookups.index_fault(lookups.indices[bad], bad));
}

/// The block's column slice, and the N columns of it that this lane takes.
template <int N>
struct LaneColumns {
  LaneGroups groups;
  int slice;
  /// The block's number among those of its slice.
  int block;
  int column;
  /// This is false for lanes past the row's end. They read the slice's first columns and write
  /// nothing.
  bool active;

  /// `index` is the block's number among those of its job.
  __device__ LaneColumns(const SlicedGrid& grid, std::uint32_t index) : groups{grid.lane_bits} {
    const std::uint32_t first_slice = grid.slice_blocks.divide(index);
    block = static_cast<int>(index - first_slice * grid.slice_blocks.value());
    move_to(static_cast<int>(first_slice), grid);
  }

  __device__ void move_to(int new_slice, const SlicedGrid& grid) {
    slice = new_slice;
    active = slice * groups.lanes() + groups.member() < grid.pieces;
    column = first_column() + (active ? groups.member() * N : 0);
  }

  __device__ int first_column() const { return slice * groups.lanes() * N; }
};

/// Absent items read these zeros in place of a slice of a row, so that no load needs a test.
__device__ inline const void* zero_slice() {
  static uint4 zeros[warp_lanes];
  return zeros;
}

/// What a lane loads of a row.
template <class Source, int N>
using RowPiece = decltype(std::declval<Source>().template read<N>({}, 0));

/// The bytes of registers that a piece takes while in flight. A quantized one also holds its row's
/// scale and bias.
template <class Source, int N>
inline constexpr std::size_t piece_bytes = is_quantized<Source> ? 16 : sizeof(RowPiece<Source, N>);

/// Four staged items, which a lane fetches in a few wide reads.
template <class Source, class Reducer>
struct Quad {
  vec<typename Source::Row, quad_items> rows;
  vec<typename Reducer::Tag, quad_items> tags;

  template <int N>
  using Loaded = vec<RowPiece<Source, N>, quad_items>;

  template <class Entries>
  __device__ __forceinline__ void set(int slot, const Source& source, int first_column,
                                      const Entries& entries, int j) {
    const bool present = entries.id[j] >= 0;
    rows[slot] = present ? source.locate(entries.id[j], entries.position[j])
                         : source.stand_in(zero_slice(), first_column);
    tags[slot] = present ? Reducer::tag(entries.weight[j], entries.position[j]) : Reducer::absent();
  }

  template <int N>
  __device__ __forceinline__ Loaded<N> load(const Source& source, int column) const {
    const auto handles = rows;
    Loaded<N> loaded;
    // If the compiler hoisted the column into a 64-bit offset, each load would take two
    // instructions and not one.
    if constexpr (piece_bytes<Source, N> == 16) column = opaque(column);
    CUEMBED_UNROLL
    for (int i = 0; i < quad_items; ++i) loaded[i] = source.template read<N>(handles[i], column);
    return loaded;
  }

  template <class State, class Pieces>
  __device__ __forceinline__ void add_to(State& state, const Pieces& loaded) const {
    const auto own_tags = tags;
    CUEMBED_UNROLL
    for (int i = 0; i < quad_items; ++i) state.template add<PortableMath>(loaded[i], own_tags[i]);
  }
};

/// Stores a `Sum` as T, with none of the run-time choices of `StoreSum`.
template <class T>
struct FastStore {
  T* data;
  std::uint32_t pitch;

  __device__ __forceinline__ T* at(std::uint32_t row, int column) const {
    char* const lane_start = reinterpret_cast<char*>(data + static_cast<std::uint32_t>(column));
    return reinterpret_cast<T*>(lane_start + std::uint64_t{row} * pitch);
  }

  template <class Math, class State>
  __device__ __forceinline__ void write(std::uint32_t row, int column, const State& state) const {
    store_output(at(row, column), Math::template cast<T>(state.sum));
  }
};

/// Wraps a sink with a faster path for the two common cases: storing sums in the source's own type,
/// and a `ScaledStep` on a table of that type. The tests of type and stride are made here, once,
/// and not for each row.
template <class T, class Sink>
struct FastPathSink {
  static constexpr bool may_store = std::is_same_v<Sink, StoreSum>;
  static constexpr bool may_update = std::is_same_v<Sink, UpdateRows<T, BuiltInRule>>;

  FastPathSink() = default;
  CUEMBED_HD explicit FastPathSink(const Sink& any_sink) : sink(any_sink) {
    if constexpr (may_store) is_fast = !sink.accumulate;
    if constexpr (may_update) is_fast = sink.rule.is_scaled_step && !sink.has_misses;
    if constexpr (may_store || may_update) {
      const auto pitch = static_cast<std::uint64_t>(sink.out.stride) * sizeof(T);
      is_fast = is_fast != 0 && sink.out.dtype == dtype_of<T>() && pitch <= UINT32_MAX;
      fast = {static_cast<T*>(sink.out.data), static_cast<std::uint32_t>(pitch)};
    }
  }

  /// Calls `f` with the fast store if that will do, and otherwise with the sink.
  template <class F>
  __device__ __forceinline__ void use(const F& f) const {
    if constexpr (may_store) {
      if (is_fast != 0) return f(fast);
    }
    f(sink);
  }

  FastStore<T> fast{};
  int is_fast = 0;
  Sink sink;
};

template <class T>
__device__ inline T* reduce_memory() {
  extern __shared__ uint4 reduce_shared[];
  return reinterpret_cast<T*>(reduce_shared);
}

}  // namespace cuembed::detail::cuda

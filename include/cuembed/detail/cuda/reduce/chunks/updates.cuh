// How the by-chunk schedule applies an optimizer. An update reads the rows that it writes, so it is
// fast only if those reads start early. Write-through stores gained nothing on an H100, nor did
// `red.add` for SGD.
#pragma once

#include "cuembed/detail/cuda/reduce/chunks/job.cuh"

namespace cuembed::detail::cuda {

using QuadRows = vec<std::uint32_t, quad_items>;

__device__ inline bool has_one_slice(const SlicedGrid& grid) {
  return grid.pieces <= 1 << grid.lane_bits;
}

/// A row of several slices needs a pass before its update, to sum its squares. In that pass a
/// segment's number is its last entry.
template <class Job>
__device__ __forceinline__ std::uint32_t target_of_entry(std::uint32_t entry) {
  const RunSegments& segments = Job::own().items.segments;
  return segments.transposed.rows[entry] - segments.table.first_row;
}

/// The same thread meets an entry in each slice, in order, so these additions have a fixed order.
template <class Job, class Real>
__device__ __forceinline__ void add_slice_squares(std::uint32_t entry, int column, Real squares) {
  const Job& job = Job::own();
  Real* const so_far = in_global(job.squares + entry);
  const int slice = column / Job::columns >> job.grid.lane_bits;
  if (slice == 0) {
    __stcg(so_far, squares);
  } else if (slice + 1 < job.grid.slices()) {
    atomicAdd(so_far, squares);
  } else {
    float& kept = job.sink.sink.row_state(target_of_entry<Job>(entry));
    kept = job.sink.sink.next_row_state(kept, __ldcg(so_far) + squares);
  }
}

/// Applies any rule to a finished segment. The rules' code is long, so it is not inlined. All the
/// lanes of a group call this together.
template <class Job>
__device__ __noinline__ void update_row(std::uint32_t segment, int column, bool active,
                                        typename Job::State sums) {
  const SlicedGrid& grid = Job::own().grid;
  const auto& sink = Job::own().sink.sink;
  Wide<typename Job::Element> row_state = 0;
  if (sink.has_row_state()) {
    const LaneGroups groups{grid.lane_bits};
    if (!grid.is_serial) row_state = sink.row_state(segment);
    if (grid.is_serial || has_one_slice(grid)) {
      const std::uint32_t target = grid.is_serial ? target_of_entry<Job>(segment) : segment;
      const vec<decltype(row_state), 1> own{
          active ? sink.template squares<PortableMath>(target, column, sums.sum) : 0};
      const auto squares = groups.sum(own, groups.own_lanes())[0];
      if (grid.is_serial) {
        if (groups.member() == 0) add_slice_squares<Job>(segment, column, squares);
        return;
      }
      row_state = sink.next_row_state(row_state, squares);
      if (groups.member() == 0) sink.row_state(segment) = row_state;
    }
  }
  if (active) sink.template write<PortableMath>(segment, column, sums, row_state);
}

/// Asks the L2 cache for what `update_row` will read.
template <class Job>
__device__ __forceinline__ void prefetch_rows(const QuadRows& rows, int column) {
  if (!names_any(rows) || Job::own().grid.is_serial) return;
  Job::own().sink.sink.for_each_array(column, [&](const void* first, std::int64_t pitch) {
    CUEMBED_UNROLL
    for (int i = 0; i < quad_items; ++i) {
      if (!Job::own().sink.sink.is_in_out(rows[i])) continue;
      prefetch_line(static_cast<const char*>(first) + rows[i] * pitch);
    }
  });
}

/// The fast path of a `ScaledStep` on a table of the gradient's type. It updates `count` rows
/// together, and loads them while their gradients are still on the way. If the rule has row state,
/// the whole warp must call it.
template <class Job, int count>
class FastUpdate {
 public:
  static constexpr int N = Job::columns;
  using T = typename Job::Element;
  using Real = Wide<T>;
  using Rows = vec<std::uint32_t, count>;

  /// The rows should not evict the gradient from the L2 cache. But a store to only some of a sector
  /// needs that sector to stay there.
  __device__ static Use use_of_rows() {
    return Job::own().sink.fast.pitch % sector_bytes == 0 ? Use::once : Use::again;
  }

  __device__ __forceinline__ FastUpdate(const Rows& rows, int column, Use use) : column_(column) {
    const bool has_row_state = sink().has_row_state();
    CUEMBED_UNROLL
    for (int i = 0; i < count; ++i) {
      weights_[i] = load_words<N>(address(rows[i]), rows[i] != no_segment, use);
      row_states_[i] =
          has_row_state && rows[i] != no_segment ? *in_global(sink().state.rows + rows[i]) : 0;
    }
  }

  /// Each of `rows` is the one that the constructor loaded, or `no_segment`.
  __device__ __forceinline__ void update(const Rows& rows, bool active,
                                         const vec<typename Job::State, count>& sums) {
    auto steps = vec<ScaledStep<Real>, count>::filled(sink().common_step);
    if (sink().has_row_state()) {
      sink().with_row_steps([&](const auto& formula) {
        if (has_one_slice(Job::own().grid)) this->update_row_states(formula, rows, active, sums);
        CUEMBED_UNROLL
        for (int i = 0; i < count; ++i) steps[i] = formula.scaled_step(row_states_[i]);
      });
    }
    Rows key_rows = rows;
    if (is_16_bit_float<T> && sink().cache != nullptr && sink().is_stochastic) {
      const CacheSlot* const slots = in_global(sink().cache->slots);
      CUEMBED_UNROLL
      for (int i = 0; i < count; ++i) key_rows[i] = slots[rows[i] != no_segment ? rows[i] : 0].row;
    }
    CUEMBED_UNROLL
    for (int i = 0; i < count; ++i) {
      if (rows[i] == no_segment || !active) continue;
      vec<Real, N> weights = cast<Real>(weights_[i]);
      CUEMBED_UNROLL
      for (int k = 0; k < N; ++k) steps[i](weights[k], sums[i].sum[k], nullptr);
      store_output(address(rows[i]),
                   sink().template rounded<PortableMath, T>(key_rows[i], column_, weights));
    }
  }

 private:
  __device__ static const auto& sink() { return Job::own().sink.sink; }
  __device__ T* address(std::uint32_t row) const { return Job::own().sink.fast.at(row, column_); }

  /// For rows that lie within one lane group. Wider ones have had a pass of their own for this.
  template <class Formula>
  __device__ __forceinline__ void update_row_states(const Formula& formula, const Rows& rows,
                                                    bool active,
                                                    const vec<typename Job::State, count>& sums) {
    const LaneGroups groups{Job::own().grid.lane_bits};
    vec<Real, count> squares;
    CUEMBED_UNROLL
    for (int i = 0; i < count; ++i) squares[i] = active ? squares_of(sums[i].sum) : 0;
    if (const Real decay = formula.row_decay(); decay != 0) {
      CUEMBED_UNROLL
      for (int i = 0; i < count; ++i) {
        squares[i] = active ? squares_of(fma(decay, cast<Real>(weights_[i]), sums[i].sum)) : 0;
      }
    }
    squares = groups.sum(squares, all_lanes);
    CUEMBED_UNROLL
    for (int i = 0; i < count; ++i) {
      const auto state =
          static_cast<float>(formula.update_row(row_states_[i], squares[i] * sink().inverse_width));
      row_states_[i] = state;
      if (rows[i] != no_segment && groups.member() == 0) {
        *in_global(sink().state.rows + rows[i]) = state;
      }
    }
  }

  int column_;
  vec<vec<T, N>, count> weights_;
  vec<Real, count> row_states_;
};

/// Hands a finished segment to `sink`, which is the job's sink or its fast store.
template <class Job, class Sink>
__device__ __forceinline__ void deliver(const Sink& sink, std::uint32_t segment, int column,
                                        bool active, const typename Job::State& whole) {
  if constexpr (is_update<Sink>) {
    update_row<Job>(segment, column, active, whole);
  } else if constexpr (std::is_same_v<Sink, AddSquares>) {
    const LaneGroups groups{Job::own().grid.lane_bits};
    const vec<Wide<typename Job::Element>, 1> own{active ? squares_of(whole.sum) : 0};
    const double squares = groups.sum(own, groups.own_lanes())[0];
    // The same thread meets a segment in each slice, so these additions have a fixed order.
    if (groups.member() == 0) atomicAdd(in_global(sink.totals + segment), squares);
  } else if (active) {
    sink.template write<PortableMath>(segment, column, whole);
  }
}

}  // namespace cuembed::detail::cuda

// The running results of some segments, over all their columns, and how they reach a sink.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "cuembed/detail/cpu/runtime/context.hpp"
#include "cuembed/detail/cpu/simd/avx512.hpp"
#include "cuembed/detail/cpu/simd/prefetch.hpp"
#include "cuembed/detail/cpu/simd/simd.hpp"
#include "cuembed/detail/optim/update_rows.hpp"

namespace cuembed::detail::cpu {

template <class Sink, class = void>
inline constexpr bool has_output_matrix = false;
template <class Sink>
inline constexpr bool has_output_matrix<Sink, std::void_t<decltype(Sink::out.dtype)>> = true;

/// Calls `f` with a copy of the sink, which its stores cannot alias, and whose output type the
/// compiler knows, which takes the choice of it out of the loops.
template <class Sink, class F>
void with_local_sink(const Sink& sink, const F& f) {
  if constexpr (has_output_matrix<Sink>) {
    with_dtype(sink.out.dtype, [&](auto type) {
      Sink local = sink;
      local.out.dtype = dtype_of<typename decltype(type)::type>();
      f(local);
    });
  } else {
    f(Sink(sink));
  }
}

template <class State>
inline constexpr int columns_of = 0;
template <template <int> class State, int N>
inline constexpr int columns_of<State<N>> = N;

// A register holds one of a reducer's states or, in AVX-512, two that are adjacent.

template <class State>
void restore(State& block, const State* saved) {
  block = *saved;
}

/// Calls `f(i, state)` for each state that a register holds.
template <class State, class F>
void for_each_state(const State& block, const F& f) {
  f(0, block);
}

#if defined(CUEMBED_AVX2)
template <class Half>
inline constexpr int columns_of<avx512::LineState<Half>> = avx512::lanes;

template <class Half>
void restore(avx512::LineState<Half>& block, const Half* saved) {
  block.join(saved[0], saved[1]);
}

template <class Half, class F>
void for_each_state(const avx512::LineState<Half>& block, const F& f) {
  f(0, block.template half<0>());
  f(1, block.template half<8>());
}
#endif

/// Copies N columns of a state, from `first` on, for each of the reducers.
template <int N, class State, class Wider>
auto copy_columns(const Wider& from, int first, State& to) -> decltype(void(to.sum)) {
  to.sum = load<N>(&from.sum[first]);
}

template <int N, class State, class Wider>
auto copy_columns(const Wider& from, int first, State& to) -> decltype(void(to.total)) {
  copy_columns<N>(from.rows, first, to.rows);
  to.total = from.total;
}

template <int N, class State, class Wider>
auto copy_columns(const Wider& from, int first, State& to) -> decltype(void(to.best)) {
  to = {load<N>(&from.best[first]), load<N>(&from.winner[first]), from.first,
        from.first_is_nan >> first};
}

/// A view of consecutive rows of running results. Each has blocks of 8 columns, and then a rest of
/// 4, 2 and 1 columns as the width requires. In a row of 8 or more, the rest is first reduced as
/// one more block, of the last 8 columns.
template <class Reducer>
struct PartialRows {
  template <int N>
  using State = typename Reducer::template State<N>;

  // Rows lie on cache lines of their own, since a neighbour may belong to another thread.
  struct alignas(tuning::cache_line) Rest {
    State<4> four;
    State<2> two;
    State<1> one;
  };

  State<8>* blocks;
  Rest* rests;
  int width;
  std::int64_t pitch;  // the blocks from one row to the next

  static std::int64_t pitch_for(int width) { return round_up(ceil_div(width, 8), 4); }

  static std::int64_t row_bytes(int width) {
    return static_cast<std::int64_t>(pitch_for(width) * sizeof(State<8>) + sizeof(Rest));
  }

  template <class Memory>
  static PartialRows take(Memory& memory, std::int64_t count, int width) {
    const std::int64_t pitch = pitch_for(width);
    return {memory.template take<State<8>>(count * pitch), memory.template take<Rest>(count), width,
            pitch};
  }

  PartialRows from(std::int64_t row) const {
    return {blocks + row * pitch, rests + row, width, pitch};
  }

  /// Calls `f(column, pick)` for each member of `Rest` in use, where `pick` names the member.
  template <class F>
  void for_rest(const F& f) const {
    if ((width & 7) == 0) return;
    if ((width & 4) != 0) f(width & ~7, &Rest::four);
    if ((width & 2) != 0) f(width & ~3, &Rest::two);
    if ((width & 1) != 0) f(width & ~1, &Rest::one);
  }

  void copy_rests_from_blocks(int count) const {
    for_rest([&](int column, auto pick) {
      constexpr int n = columns_of<std::decay_t<decltype(rests->*pick)>>;
      for (int row = 0; row < count; ++row) {
        copy_columns<n>(from(row).blocks[width / 8], column - (width - 8), rests[row].*pick);
      }
    });
  }

  /// Merges the first row of `later` into the first of these.
  void merge(const PartialRows& later) const {
    for (int block = 0; block < width / 8; ++block) blocks[block].merge(later.blocks[block]);
    for_rest([&](int /*column*/, auto pick) { (rests->*pick).merge(later.rests->*pick); });
  }
};

/// Asks for what the sink will read or write of these segments, while they are being reduced. A
/// store that misses the cache holds up all the stores after it.
template <class Sink>
void prefetch_targets([[maybe_unused]] const std::uint32_t* segments, [[maybe_unused]] int count,
                      [[maybe_unused]] const Sink& sink) {
  if constexpr (is_update<Sink>) {
    using Real = typename Sink::Real;
    const auto columns = std::min<std::int64_t>(sink.out.width, tuning::update_lead_columns);
    for (int column = 0; column < columns; column += tuning::cache_line / sizeof(Real)) {
      sink.for_each_array(column, [&](const void* first, std::int64_t pitch) {
        for (int i = 0; i < count; ++i) prefetch_line(first, segments[i] * pitch);
      });
    }
  } else if constexpr (has_output_matrix<Sink>) {
    const std::int64_t size = size_of(sink.out.dtype);
    if (fits(sink.out.rows, sink.out.width * size, tuning::memory().cached_bytes)) return;
    const std::int64_t bytes = std::min(sink.out.width * size, tuning::target_lead_bytes);
    for (int i = 0; i < count; ++i)
      prefetch(sink.out.data, segments[i] * sink.out.stride * size, bytes);
  }
}

/// Hands the first `count` rows to the sink, row i as `segments[i]`.
template <class Math, class Reducer, class Sink>
void write_rows(const PartialRows<Reducer>& shared_rows, const std::uint32_t* segments, int count,
                const Sink& shared_sink) {
  Math::run([&] {
    with_local_sink(shared_sink, [&, rows = shared_rows, count](const Sink& sink) {
      for (int i = 0; i < count; ++i) {
        const auto* blocks = rows.from(i).blocks;
        const std::uint32_t segment = segments[i];
        for (int block = 0; block < rows.width / 8; ++block) {
          sink.template write<Math>(segment, block * 8, blocks[block]);
        }
      }
      rows.for_rest([&](int column, auto pick) {
        for (int i = 0; i < count; ++i) {
          sink.template write<Math>(segments[i], column, rows.rests[i].*pick);
        }
      });
    });
  });
}

/// Hands rows to an update, which may need each whole row before it writes.
template <class Math, class Reducer, class G, class Rule>
void write_rows(const PartialRows<Reducer>& rows, const std::uint32_t* segments, int count,
                const UpdateRows<G, Rule>& shared_sink) {
  Math::run([&] {
    const UpdateRows<G, Rule> sink = shared_sink;  // Stores cannot alias a local copy.
    for (int i = 0; i < count; ++i) {
      const PartialRows<Reducer> row = rows.from(i);
      const auto for_each_block = [&](const auto& f) {
        for (int block = 0; block < row.width / 8; ++block) f(block * 8, row.blocks[block]);
        row.for_rest([&](int column, auto pick) { f(column, row.rests->*pick); });
      };
      Wide<G> row_state = 0;
      if (sink.has_row_state()) {
        for_each_block([&](int column, const auto& state) {
          row_state += sink.template squares<Math>(segments[i], column, state.sum);
        });
        float& kept = sink.row_state(segments[i]);
        row_state = kept = sink.next_row_state(kept, row_state);
      }
      for_each_block([&](int column, const auto& state) {
        sink.template write<Math>(segments[i], column, state, row_state);
      });
    }
  });
}

}  // namespace cuembed::detail::cpu

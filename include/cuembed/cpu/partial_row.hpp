// The state of a reduction over all the columns of a row, and the loop that adds rows to it.
#pragma once

#include <cstdint>

#include "cuembed/cpu/segments.hpp"
#include "cuembed/cpu/simd.hpp"

namespace cuembed::detail::cpu {

/// A view of the states of one row: blocks of 8 columns, then 4, 2 and 1 as the width has them.
template <class Reducer>
struct PartialRow {
  template <int N>
  using State = typename Reducer::template State<N>;

  // On lines of its own, since neighbours belong to other threads.
  struct alignas(tuning::cache_line) Rest {
    State<4> four;
    State<2> two;
    State<1> one;
  };

  State<8>* blocks;
  Rest* rest;
  int width;

  /// Calls `f(column, pick)` for each state of `rest` in use, where `pick` names the member.
  template <class F>
  void for_rest(const F& f) const {
    if ((width & 7) == 0) return;
    if ((width & 4) != 0) f(width & ~7, &Rest::four);
    if ((width & 2) != 0) f(width & ~3, &Rest::two);
    if ((width & 1) != 0) f(width & ~1, &Rest::one);
  }

  void merge(const PartialRow& later) const {
    for (int block = 0; block < width / 8; ++block) blocks[block].merge(later.blocks[block]);
    for_rest([&](int /*column*/, auto pick) { (rest->*pick).merge(later.rest->*pick); });
  }

  template <class Math, class Sink>
  void write(const Sink& shared_sink, std::uint32_t segment) const {
    Math::run([&] {
      const Sink sink = shared_sink;  // which its own stores cannot alias
      const PartialRow row = *this;
      for (int block = 0; block < row.width / 8; ++block) {
        sink.template write<Math>(segment, block * 8, row.blocks[block]);
      }
      row.for_rest([&](int column, auto pick) {
        sink.template write<Math>(segment, column, row.rest->*pick);
      });
    });
  }
};

template <class Reducer>
class PartialRows {
  using Row = PartialRow<Reducer>;

 public:
  PartialRows(CpuContext& context, std::int64_t count, int width)
      : width_(width),
        pitch_(round_up(width / 8, 8)),  // whole cache lines
        blocks_(context.take<typename Row::template State<8>>(count * pitch_)),
        rests_(context.take<typename Row::Rest>(count)) {}

  Row operator[](std::int64_t i) const { return {blocks_ + i * pitch_, rests_ + i, width_}; }

 private:
  int width_;
  int pitch_;
  typename Row::template State<8>* blocks_;
  typename Row::Rest* rests_;
};

/// Adds consecutive entries to a partial row, a tile of columns at a time so that the sums stay in
/// registers. Meanwhile it prefetches the same columns of the entries `ahead` places further on.
template <class Math, class Source, class Reducer>
struct AddEntries {
  using Row = PartialRow<Reducer>;
  template <int N>
  using State = typename Reducer::template State<N>;

  // Larger states than float sums would spill from a tile of many blocks.
  static constexpr int widest_tile = sizeof(State<8>) <= 48 ? Math::tile_blocks : 2;

  const Source& source;
  const Entry<Source, Reducer>* entries;
  int count;
  int ahead;
  bool starts_row;

  void to(const Row& row) const {
    add_blocks<widest_tile>(row, 0);
    row.for_rest([&](int column, auto pick) { add_tile<1>(column, &(row.rest->*pick)); });
  }

 private:
  template <int Blocks>
  void add_blocks(const Row& row, int block) const {
    for (; block + Blocks <= row.width / 8; block += Blocks) {
      add_tile<Blocks>(block * 8, row.blocks + block);
    }
    if constexpr (Blocks > 1) add_blocks<Blocks / 2>(row, block);
  }

  template <int Blocks, template <int> class StateOf, int N>
  void add_tile(int column, StateOf<N>* saved) const {
    constexpr std::int64_t element_bytes = sizeof(typename Source::Element);
    StateOf<N> states[Blocks];
    CUEMBED_CPU_UNROLL
    for (int k = 0; k < Blocks; ++k) states[k] = starts_row ? StateOf<N>{} : saved[k];
    for (int i = 0; i < count; ++i) {
      prefetch(source.address(entries[i + ahead].row), column * element_bytes,
               Blocks * N * element_bytes);
      const Entry<Source, Reducer> entry = entries[i];
      CUEMBED_CPU_UNROLL
      for (int k = 0; k < Blocks; ++k) {
        states[k].template add<Math>(source.template load<N>(entry.row, column + k * N), entry.tag);
      }
    }
    CUEMBED_CPU_UNROLL
    for (int k = 0; k < Blocks; ++k) saved[k] = states[k];
  }
};

}  // namespace cuembed::detail::cpu

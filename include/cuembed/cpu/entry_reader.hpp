// The inner loops of the gather-reduce engine, which add source rows to partial rows.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "cuembed/cpu/partial_rows.hpp"
#include "cuembed/cpu/prefetch.hpp"
#include "cuembed/cpu/segments.hpp"

namespace cuembed::detail::cpu {

/// Reduces a group of entries, a tile of columns at a time so that the sums stay in registers.
/// Meanwhile it prefetches the same columns of the entries `ahead` places further on.
template <class Math, class Source, class Reducer>
struct AddGroup {
  template <int N>
  using State = typename Reducer::template State<N>;

  // Larger states than float sums would spill from a tile of many blocks.
  static constexpr int widest_tile = sizeof(State<8>) <= 48 ? Math::tile_blocks : 2;

  Source source;
  const Entry<Source, Reducer>* entries;
  /// Row i takes the entries from `ends[i - 1]` up to `ends[i]`.
  const int* ends;
  PartialRows<Reducer> rows;
  int row_count;
  int ahead;
  /// Otherwise the entries are added to what the rows hold.
  bool starts_rows;

  void operator()() const {
    const AddGroup group = *this;  // which its stores cannot alias
    group.add_blocks<widest_tile>(0);
    group.rows.for_rest([&](int column, auto pick) {
      group.add_tile<1>(column, [&](int row) { return &(group.rows.rests[row].*pick); });
    });
  }

  template <int Blocks>
  void add_blocks(int block) const {
    for (; block + Blocks <= rows.width / 8; block += Blocks) {
      add_tile<Blocks>(block * 8, [&](int row) { return rows.from(row).blocks + block; });
    }
    if constexpr (Blocks > 1) add_blocks<Blocks / 2>(block);
  }

  template <int Blocks, class StatesOf>
  void add_tile(int column, const StatesOf& states_of) const {
    const auto* first = entries;
    for (int row = 0; row < row_count; ++row) {
      const auto* last = entries + ends[row];
      add_entries<Blocks>(first, last, column, states_of(row));
      first = last;
    }
  }

  template <int Blocks, template <int> class StateOf, int N>
  void add_entries(const Entry<Source, Reducer>* entry, const Entry<Source, Reducer>* last,
                   int column, StateOf<N>* saved) const {
    constexpr std::int64_t element_bytes = sizeof(typename Source::Element);
    StateOf<N> states[Blocks];
    CUEMBED_CPU_UNROLL
    for (int k = 0; k < Blocks; ++k) states[k] = starts_rows ? StateOf<N>{} : saved[k];
    for (; entry != last; ++entry) {
      prefetch(source.address(entry[ahead].row), column * element_bytes,
               element_bytes * Blocks * N);
      const auto [row, tag] = *entry;
      CUEMBED_CPU_UNROLL
      for (int k = 0; k < Blocks; ++k) {
        states[k].template add<Math>(source.template load<N>(row, column + k * N), tag);
      }
    }
    CUEMBED_CPU_UNROLL
    for (int k = 0; k < Blocks; ++k) saved[k] = states[k];
  }
};

/// Reads the entries of a chunk in order. They are decoded, and their rows touched, a burst at a
/// time and well ahead of their use.
template <class Math, class Walk, class Source, class Reducer>
class EntryReader {
 public:
  EntryReader(const Walk& walk, const Source& source, std::int64_t begin, std::int64_t end,
              std::int64_t row_bytes)
      : walk_(walk),
        source_(source),
        end_(end),
        window_begin_(begin),
        ahead_(prefetch_distance(row_bytes)) {}

  std::int64_t next() const { return window_begin_ + used_; }

  /// Reduces at most `tuning::group_entries` entries, cut as `AddGroup::ends` says.
  void reduce_group(const int* ends, int count, const PartialRows<Reducer>& rows,
                    bool starts_rows = true) {
    const int entries = ends[count - 1];
    while (decoded_ < used_ + entries + tuning::touch_lead) Math::run([this] { decode_burst(); });
    Math::run(AddGroup<Math, Source, Reducer>{source_, window_ + used_, ends, rows, count, ahead_,
                                              starts_rows});
    used_ += entries;
  }

  /// Makes the first of `rows` the reduction of any number of entries, up to `end`.
  void reduce_until(std::int64_t end, const PartialRows<Reducer>& rows) {
    bool starts_rows = true;
    do {
      const auto entries =
          static_cast<int>(std::min<std::int64_t>(end - next(), tuning::group_entries));
      reduce_group(&entries, 1, rows, std::exchange(starts_rows, false));
    } while (next() < end);
  }

 private:
  using Decoded = Entry<Source, Reducer>;

  void decode_burst() {
    if (decoded_ + tuning::burst > tuning::window) {
      std::copy(window_ + used_, window_ + decoded_, window_);
      window_begin_ += used_;
      decoded_ -= std::exchange(used_, 0);
    }
    const std::int64_t first = window_begin_ + decoded_;
    const auto count = static_cast<int>(std::clamp<std::int64_t>(end_ - first, 0, tuning::burst));
    Decoded* entries = window_ + decoded_;
    const Source source = source_;  // which the stores below cannot alias
    walk_.template decode<Math, Reducer>(source, first, count, [&](int i, Decoded entry) {
      touch(source.address(entry.row));
      entries[i] = entry;
    });
    std::fill(entries + count, entries + tuning::burst, Decoded::absent());
    decoded_ += tuning::burst;
  }

  const Walk& walk_;
  const Source& source_;
  std::int64_t end_;
  std::int64_t window_begin_;
  int ahead_;
  int used_ = 0;
  int decoded_ = 0;
  Decoded window_[tuning::window];
};

}  // namespace cuembed::detail::cpu

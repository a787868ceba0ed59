// The inner loops of the gather-reduce engine, which add source rows to partial rows.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "cuembed/detail/cpu/reduce/direct_rows.hpp"
#include "cuembed/detail/cpu/reduce/partial_rows.hpp"
#include "cuembed/detail/cpu/simd/prefetch.hpp"

namespace cuembed::detail::cpu {

/// Larger states than float sums would spill from a tile of many blocks.
template <class Reducer>
inline constexpr bool has_small_states = sizeof(typename Reducer::template State<8>) <= 48;

/// A source that inherits `read` from `MatrixRows` has plain rows, and only then are the types
/// equal.
template <class Source>
inline constexpr bool has_plain_rows =
    std::is_same_v<decltype(&Source::template read<8>),
                   decltype(&MatrixRows<typename Source::Element>::template read<8>)>;

/// Only the commonest loops get further variants, since each adds to the time of a build.
template <class Source, class Reducer>
inline constexpr bool sums_plain_rows =
    has_plain_rows<Source> && std::is_base_of_v<Sum<float>, Reducer>;

template <class Math, int N, class Source>
auto read_columns(const Source& source, typename Source::Row row, int column) {
  return source.template read<N>(row, column);
}

template <class Math, int N, class T>
auto read_columns(const WonColumns<T>& source, typename WonColumns<T>::Row row, int column) {
  if constexpr (Math::has_selects && std::is_same_v<vec<Wide<T>, N>, vec<float, 8>>) {
    if (row.bag < 0) return vec<float, 8>{};
    const FeatureMap::Result result = source.gradient.map.find(row.bag);
    const auto values = Math::template cast<float>(
        load<8>(source.gradient.matrix.row(result.row) + result.column + column));
    if (!result.may_be_max) return values;
    return Math::keep_won(
        values, source.winners + result.row * source.winners_stride + result.padded_column + column,
        row.position);
  } else {
    return source.template read<N>(row, column);
  }
}

/// Reduces a group of entries, a tile of columns at a time so that the sums stay in registers.
/// Meanwhile it prefetches the same columns of the entry that is `ahead` further on, unless that is
/// 0. A `Block` is what one register holds of a tile.
template <class Math, class Source, class Reducer, class Direct,
          class Block = typename Reducer::template State<8>>
struct AddGroup {
  static constexpr int widest_tile = has_small_states<Reducer> ? Math::tile_blocks : 2;
  using Row = typename Source::Row;

  Source source;
  const Row* located;
  const typename Reducer::Tag* tags;
  /// Row i takes the entries from `ends[i - 1]` up to `ends[i]`.
  const int* ends;
  PartialRows<Reducer> rows;
  int row_count;
  int ahead;
  /// Whether the last byte of a tile needs a prefetch of its own.
  bool straddles;
  /// If this is false, the entries are added to what the rows already hold.
  bool starts_rows;
  /// If there are any, these take the results in place of `rows`.
  Direct direct;

  void operator()() const {
    const AddGroup group = *this;  // Stores cannot alias a local copy.
    const PartialRows<Reducer>& own = group.rows;
    if constexpr (columns_of<Block> == 8) {
      if (own.width < 8) {
        return own.for_rest([&](int column, auto pick) {
          group.add_tile<1>(column,
                            [&](int row, int /*k*/) -> auto& { return own.rests[row].*pick; });
        });
      }
    }
    group.add_blocks<widest_tile>(group.add_wide_tiles());
    if (!group.direct) own.copy_rests_from_blocks(group.row_count);
  }

  /// The blocks that a tile surely has. One that is more than half full is cheaper than several
  /// smaller ones, but each block that it may lack takes a register for its offset.
  static constexpr int sure_blocks(int blocks) { return blocks > 8 ? blocks : blocks / 2 + 1; }

  /// Takes tiles that fill all of AVX2's registers, while they save a pass over the entries.
  /// Returns the first block that is left.
  int add_wide_tiles() const {
    int block = 0;
    if constexpr (widest_tile == 8 && sums_plain_rows<Source, Reducer>) {
      constexpr int wide = tuning::wide_tile_blocks;
      const auto pays = [](int left) { return left == wide || left > 2 * widest_tile; };
      if (!tuning::memory().sums_in_wide_tiles) return block;
      for (; pays(ceil_div(rows.width, 8) - block) && 8 * (block + wide) <= rows.width;
           block += wide) {
        add_tile_at<wide>(block);
      }
    }
    return block;
  }

  template <int Blocks>
  void add_blocks(int block) const {
    const int last = (rows.width - 1) / columns_of<Block>;
    for (; block + sure_blocks(Blocks) - 1 <= last; block += Blocks) add_tile_at<Blocks>(block);
    if constexpr (Blocks > 1) add_blocks<Blocks / 2>(block);
  }

  template <int Blocks>
  void add_tile_at(int block) const {
    constexpr int n = columns_of<Block>;
    const int last = (rows.width - 1) / n;
    add_tile<Blocks>(std::min(block * n, rows.width - n), [&](int row, int k) -> auto& {
      const int own = k < sure_blocks(Blocks) ? block + k : std::min(block + k, last);
      return rows.from(row).blocks[own * (n / 8)];
    });
  }

  /// Blocks that would reach past the row's end are moved back to end there.
  template <int Blocks, class Saved>
  void add_tile(int column, const Saved& saved) const {
    using Tile =
        std::conditional_t<(columns_of<Block> > 8), Block, std::decay_t<decltype(saved(0, 0))>>;
    constexpr int n = columns_of<Tile>;
    constexpr int unmoved = Blocks > 8 ? Blocks : (Blocks + 1) / 2;
    int offsets[Blocks];
    CUEMBED_CPU_UNROLL
    for (int k = 0; k < Blocks; ++k) {
      offsets[k] = k < unmoved ? k * n : std::min(k * n, rows.width - n - column);
    }
    const Row* const later = located + ahead;
    std::int64_t entry = 0;
    for (int row = 0; row < row_count; ++row) {
      Tile states[Blocks] = {};
      if (!starts_rows) {
        CUEMBED_CPU_UNROLL
        for (int k = 0; k < Blocks; ++k) restore(states[k], &saved(row, k));
      }
      // The fewer instructions an entry takes, the more page walks the processor overlaps. So this
      // choice is made outside the loops, which GCC finds too large to do that itself.
      if (const std::int64_t end = ends[row]; ahead != 0) {
        for (; entry < end; ++entry) {
          add_entry<true>(located[entry], later[entry], tags[entry], column, offsets, states);
        }
      } else {
        for (; entry < end; ++entry) {
          add_entry<false>(located[entry], {}, tags[entry], column, offsets, states);
        }
      }
      if constexpr (has_total<Tile>) {
        // All the totals are equal, and so the compiler keeps only one.
        CUEMBED_CPU_UNROLL
        for (int k = 1; k < Blocks; ++k) states[k].total = states[0].total;
      }
      if constexpr (!std::is_same_v<Direct, NoDirectRows>) {
        if (direct) {
          direct.template write<Math, n>(row, column, offsets, states);
          continue;
        }
      }
      CUEMBED_CPU_UNROLL
      for (int k = 0; k < Blocks; ++k) {
        for_each_state(states[k], [&](int i, const auto& state) { (&saved(row, k))[i] = state; });
      }
    }
  }

  /// Each prefetch follows a load. With them all in front, rows of 512 bytes or more from memory
  /// take about 5% longer on the Zen 3.
  template <bool prefetches, class Tile, int Blocks>
  void add_entry(Row row, Row later, typename Reducer::Tag tag, int column,
                 const int (&offsets)[Blocks], Tile (&states)[Blocks]) const {
    constexpr int n = columns_of<Tile>;
    constexpr int block_bits = n * Source::column_bits;
    constexpr int blocks_a_line = std::max<int>(8 * tuning::cache_line / block_bits, 1);
    const Row from = at_tile(row, column);
    const int first = has_plain_rows<Source> ? 0 : column;
    const void* wanted = nullptr;
    if (prefetches) wanted = opaque(offset_address(source.address(later), byte_offset(column)));
    CUEMBED_CPU_UNROLL
    for (int k = 0; k < Blocks; ++k) {
      states[k].template add<Math>(read_columns<Math, n>(source, from, first + offsets[k]), tag);
      if (prefetches && k % blocks_a_line == 0) {
        if constexpr (has_plain_rows<Source> && has_small_states<Reducer>) keep_accesses_in_order();
        prefetch_line(wanted, byte_offset(offsets[k]));
      }
    }
    if (!prefetches) return;
    if (straddles) prefetch_line(wanted, byte_offset(offsets[Blocks - 1]) + (block_bits - 1) / 8);
    if constexpr (is_quantized<Source>) prefetch_line(later.tail, Source::tail_bytes - 1);
  }

  static std::int64_t byte_offset(int column) {
    return std::int64_t{static_cast<std::uint32_t>(column)} * Source::column_bits / 8;
  }

  /// A plain row's pointer is moved to the tile first, so that each block's offset is a constant.
  static Row at_tile(Row row, [[maybe_unused]] int column) {
    if constexpr (has_plain_rows<Source>) return opaque(row + column);
    return row;
  }
};

template <class Source>
bool suits_avx512([[maybe_unused]] const Source& source) {
#if defined(CUEMBED_AVX2)
  return source.width() % avx512::lanes == 0 && tuning::memory().sums_in_avx512 &&
         avx512::is_supported();
#else
  return false;
#endif
}

/// Runs an `AddGroup` with these members, in AVX-512 if the processor and the rows allow that.
template <class Math, class Source, class Reducer, class Direct, class... Members>
void add_group(const Source& source, const Members&... members) {
#if defined(CUEMBED_AVX2)
  if constexpr (std::is_same_v<Math, Avx2Math> && sums_plain_rows<Source, Reducer>) {
    using Line = avx512::LineState<typename Reducer::template State<8>>;
    using Wider = AddGroup<avx512::Math, Source, Reducer, Direct, Line>;
    if (suits_avx512(source)) return avx512::Math::run(Wider{source, members...});
  }
#endif
  Math::run(AddGroup<Math, Source, Reducer, Direct>{source, members...});
}

}  // namespace cuembed::detail::cpu

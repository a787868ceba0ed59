// The scratch of the sort that takes each table by itself, in sort/by_table.cuh. This is plain C++,
// so that it can be sized without nvcc or a device.
#pragma once

#include "cuembed/detail/cuda/scratch/engines.hpp"
#include "cuembed/detail/tables/lookups.hpp"

namespace cuembed::detail::cuda {

inline constexpr int most_sort_passes = 32 / sort_digit_bits;

/// The pairs of one feature or one table, among those of all in the order of the tables.
struct alignas(16) PairRange {
  std::uint32_t first_pair;
  std::uint32_t count;
  std::uint32_t first_tile;
  /// The feature's or the table's number.
  std::int32_t owner;
};

/// Ranges that are cut into tiles, each for one block.
struct TiledRanges {
  PairRange* ranges;
  std::uint32_t* tile_ends;
  int count;
  std::int64_t most_tiles;
};

struct TableSortScratch {
  TiledRanges features;
  TiledRanges tables;
  /// The passes alternate between two arrays of each. For a lone table, one is the transpose's own.
  std::uint32_t* keys[2];
  std::uint32_t* values[2];
  /// For each table, its entries that take part.
  std::uint32_t* entries;
  /// For each table and pass, how many keys have each digit.
  std::uint32_t* histograms;
  /// For each pass and tile, what it tells the later tiles of its table about each digit.
  std::uint32_t* tile_counts;
  BlockSummary* summaries;
  /// Those of the largest table.
  int passes;
};

/// Whether a batch is large enough to repay that sort's launches, and its tables their blocks.
inline bool repays_table_sort(const TableSortTuning& tuning, const Tables& tables,
                              const Lookups& lookups) {
  return lookups.layout != Layout::coo &&
         lookups.nnz >= (tables.is_set() ? tuning.set_keys : tuning.lone_keys) &&
         lookups.nnz / tables.feature_count() >= tuning.feature_keys &&
         tables.table_count() <= tuning.most_tables;
}

template <class Memory>
TableSortScratch take_table_sort_scratch(Memory& memory, const Tables& tables, std::int64_t nnz) {
  const auto words = [&](std::int64_t count) { return memory.template take<std::uint32_t>(count); };
  const auto tiled = [&](int count) {
    return TiledRanges{memory.template take<PairRange>(count), words(count), count,
                       nnz / table_tile + count};
  };
  const std::int64_t second = tables.is_set() ? nnz : 0;
  TableSortScratch scratch{tiled(tables.feature_count()),
                           tiled(tables.table_count()),
                           {words(nnz), words(second)},
                           {words(nnz), words(second)},
                           words(tables.table_count()),
                           nullptr,
                           nullptr,
                           memory.template take<BlockSummary>(phase_max_blocks),
                           Passes(bit_width(tables.max_rows)).count};
  // A lone table's scratch may be sized without its count of rows.
  const std::int64_t counts =
      std::int64_t{sort_digits} * (tables.is_set() ? scratch.passes : most_sort_passes);
  scratch.histograms = words(scratch.tables.count * counts);
  scratch.tile_counts = words(scratch.tables.most_tiles * counts);
  return scratch;
}

}  // namespace cuembed::detail::cuda

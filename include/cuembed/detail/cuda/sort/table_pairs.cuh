// The first two steps of sort/by_table.cuh. One lays the batch's features out table by table. The
// other checks each entry, writes it there as a pair, and counts its digits for all passes.
#pragma once

#include "cuembed/detail/cuda/runtime/bag_starts.cuh"
#include "cuembed/detail/cuda/scratch/table_sort.hpp"
#include "cuembed/detail/cuda/sort/find_bags.cuh"
#include "cuembed/detail/cuda/sort/runs.cuh"
#include "cuembed/detail/cuda/sort/tile.cuh"

namespace cuembed::detail::cuda {

/// What every kernel of that sort is given. A lone table counts as a set of one.
struct TableSort {
  TableLookups lookups;
  SortedRuns runs;
  Reporter report;
  TableSortScratch scratch;

  __device__ bool is_set() const { return lookups.tables.is_set(); }
  __device__ Lookups bags_of(int feature) const {
    return is_set() ? lookups.of(feature) : lookups.all;
  }
  __device__ std::int32_t start_of(int feature) const {
    return lookups.all.begin_of(std::int64_t{feature} * lookups.batch);
  }
  /// A table's absent entries have the key `rows`, which sorts them last.
  __device__ static Passes passes_for(std::int64_t rows) { return Passes(bit_width(rows)); }
  __device__ std::uint32_t* histogram(int table, int pass) const {
    return scratch.histograms + (table * scratch.passes + pass) * sort_digits;
  }
};

/// This block's tile. The tiles of a range are of nearly one size.
struct OwnTile {
  PairRange range;
  std::uint32_t number;
  /// Where it begins in the range.
  std::uint32_t offset;
  int size;

  /// Returns false in a block after the last tile.
  __device__ __forceinline__ bool find(const TiledRanges& all) {
    const auto index =
        first_where(all.count, [&](auto i) { return all.tile_ends[i] > blockIdx.x; });
    if (index == all.count) return false;
    range = all.ranges[index];
    number = blockIdx.x - range.first_tile;
    const auto length =
        round_up<std::uint32_t>(ceil_div(range.count, max(tiles(), 1U)), warp_lanes);
    offset = min(number * length, range.count);
    size = static_cast<int>(min(length, range.count - offset));
    return true;
  }

  __device__ std::uint32_t tiles() const {
    return ceil_div<std::uint32_t>(range.count, table_tile);
  }
  __device__ Tile from(std::uint32_t first, int multiple) const {
    return {first + offset, size, round_up(ceil_div(size, table_sort_threads), multiple)};
  }
};

__device__ inline void zero_words(std::uint32_t* words, std::int64_t count, GridStride threads) {
  for (std::int64_t i = threads.first; i < count / 4; i += threads.step) {
    reinterpret_cast<uint4*>(words)[i] = {};
  }
}

inline constexpr int lay_out_threads = 1024;

/// The first block lays the pairs out. The others clear the histograms and check the offsets.
template <class Sort>
__global__ void __launch_bounds__(lay_out_threads, 1)
    lay_out_pairs_kernel(const __grid_constant__ Sort sort) {
  const TableSortScratch& scratch = sort.scratch;
  await_earlier_kernels();
  if (blockIdx.x > 0) {
    const GridStride others{grid_stride().first - lay_out_threads,
                            grid_stride().step - lay_out_threads};
    zero_words(scratch.histograms, scratch.tables.count * scratch.passes * sort_digits, others);
    zero_words(scratch.tile_counts, scratch.tables.most_tiles * scratch.passes * sort_digits,
               others);
    const int is_bad = __syncthreads_or(check_bags(sort.lookups.all, sort.report, others) ? 1 : 0);
    if (threadIdx.x == 0) scratch.summaries[blockIdx.x] = {0, is_bad != 0 ? 1U : 0U};
    return;
  }
  // Features that overlap, as only bad offsets make them, would not fit in the scratch.
  bool overlaps = false;
  for (int f = threadIdx.x; f < scratch.features.count; f += lay_out_threads) {
    overlaps |= sort.start_of(f + 1) < sort.start_of(f);
  }
  const int ranks =
      __syncthreads_or(overlaps) != 0 ? 0 : sort.lookups.tables.first_rank_of(scratch.tables.count);

  const auto lay_out = [&](const TiledRanges& all, std::uint32_t least_tiles, const auto& make) {
    Scanned pairs{};
    Scanned tiles{};
    for (int first = 0; first < all.count; first += lay_out_threads) {
      const int i = first + static_cast<int>(threadIdx.x);
      PairRange range = i < all.count ? make(i) : PairRange{};
      const std::uint32_t own =
          i < all.count ? max(ceil_div<std::uint32_t>(range.count, table_tile), least_tiles) : 0;
      pairs = scan_block(range.count).after(pairs.total);
      tiles = scan_block(own).after(tiles.total);
      range.first_pair = pairs.before;
      range.first_tile = tiles.before;
      if (i < all.count) all.ranges[i] = range, all.tile_ends[i] = tiles.before + own;
    }
    __syncthreads();
    return pairs.total;
  };
  const std::uint32_t total = lay_out(scratch.features, 0, [&](int rank) {
    if (rank >= ranks) return PairRange{};
    const int feature = sort.lookups.tables.feature_at(rank);
    const std::uint32_t count = sort.start_of(feature + 1) - sort.start_of(feature);
    return PairRange{0, count, 0, feature};
  });
  // An empty table has a tile too, which writes where the table starts.
  lay_out(scratch.tables, 1, [&](int table) {
    const auto first_pair = [&](int rank) {
      return rank < scratch.features.count ? scratch.features.ranges[rank].first_pair : total;
    };
    scratch.entries[table] = 0;
    return PairRange{0,
                     first_pair(sort.lookups.tables.first_rank_of(table + 1)) -
                         first_pair(sort.lookups.tables.first_rank_of(table)),
                     0, table};
  });
  if (threadIdx.x == 0) sort.runs.transposed.summary->faulty = 0;
}

/// The bags of a span of one feature, which has `count` entries from `start` on. Many features have
/// bags of one length, and making sure of that is much quicker than a search.
__device__ __forceinline__ SpanOf<std::int32_t> find_own_bags(const Lookups& own,
                                                              const BagFinder& even,
                                                              std::uint32_t hotness,
                                                              std::uint32_t start, LaneSpan span) {
  const auto bags = cast<std::int32_t>(even.of_fixed({span.first - start, span.left}));
  if (own.layout == Layout::fixed) return bags;
  bool is_even = hotness > 0;
  if (is_even) {
    const BagStarts starts(own);
    const std::int32_t last = min(from_lane(bags[span_length - 1], warp_lanes - 1) + 1, own.batch);
#pragma unroll 4
    for (std::int32_t bag = from_lane(bags[0], 0) + lane_id(); bag <= last; bag += warp_lanes) {
      is_even &= starts[bag] == start + bag * hotness;
    }
  }
  return __all_sync(all_lanes, is_even) ? bags : even(own, span);
}

template <class Sort>
__global__ void __launch_bounds__(table_sort_threads, blocks_that_fit(table_sort_threads, 4))
    write_pairs_kernel(const __grid_constant__ Sort sort, int lay_out_blocks) {
  __shared__ std::uint32_t counts[most_sort_passes * sort_digits];
  const TableSortScratch& scratch = sort.scratch;
  std::int32_t& faulty = sort.runs.transposed.summary->faulty;
  for (int i = threadIdx.x; i < most_sort_passes * sort_digits; i += table_sort_threads)
    counts[i] = 0;
  await_earlier_kernels();
  for (int i = 1 + threadIdx.x; blockIdx.x == gridDim.x - 1 && i < lay_out_blocks;
       i += blockDim.x) {
    if (scratch.summaries[i].faulty != 0) faulty = 1;
  }
  OwnTile tile;
  if (!tile.find(scratch.features)) return;

  const int feature = tile.range.owner;
  const Lookups own = sort.bags_of(feature);
  const int table = sort.is_set() ? sort.lookups.tables.features[feature].table : 0;
  // A table of one tile counts its digits as it sorts.
  const Passes passes = sort.passes_for(own.num_rows);
  const int counted = scratch.tables.ranges[table].count > table_tile ? passes.count : 0;
  const std::uint32_t start = sort.start_of(feature);
  const std::uint32_t first_bag = sort.lookups.is_concat ? start : feature * sort.lookups.batch;
  const std::uint32_t hotness =
      tile.range.count % own.batch == 0 ? tile.range.count / own.batch : 0;
  const BagFinder finder(hotness);
  const auto absent = static_cast<std::uint32_t>(own.num_rows);
  std::uint32_t entries = 0;
  __syncthreads();
#pragma unroll 1
  for (int s = 0; s < 2 && tile.from(start, span_length).span(s).warp_has_any(); ++s) {
    const LaneSpan span = tile.from(start, span_length).span(s);
    const SpanOf<std::int64_t> indices = span.load(own.indices);
    LaneKeys keys;
    const SpanOf<std::int32_t> positions = span.positions();
    std::uint32_t bad = ~0U;
    CUEMBED_UNROLL
    for (int j = 0; j < span_length; ++j) {
      const int wanted = own.is_padding(indices[j]) ? -1 : positions[j];
      const bool is_present = wanted >= 0 && own.in_table(indices[j]);
      keys[j] = is_present ? static_cast<std::uint32_t>(indices[j]) : absent;
      entries += is_present ? 1 : 0;
      bad = min(bad, is_present ? ~0U : wanted + 0U);
    }
    if (bad != ~0U) {
      sort.report(own.index_fault(own.indices[bad], bad));
      faulty = 1;
    }
#pragma unroll 1
    for (int pass = 0; pass < counted; ++pass) {
      CUEMBED_UNROLL
      for (int j = 0; j < span_length; ++j) {
        if (span.has(j))
          atomicAdd(&counts[pass * sort_digits + passes.digit(pass).of(keys[j])], 1U);
      }
    }
    const LaneSpan to = tile.from(tile.range.first_pair, span_length).span(s);
    to.store(scratch.keys[0], keys);
    const SpanOf<std::int32_t> found = find_own_bags(own, finder, hotness, start, span);
    LaneKeys bags;
    CUEMBED_UNROLL
    for (int j = 0; j < span_length; ++j) bags[j] = first_bag + max(found[j], 0);
    if (sort.runs.details != nullptr) sort.runs.store_details(span, bags);
    to.store(scratch.values[0],
             sort.runs.details != nullptr ? cast<std::uint32_t>(positions) : bags);
  }
  entries = sum_of_lanes(entries);
  if (lane_id() == 0 && entries > 0) atomicAdd(scratch.entries + table, entries);
  __syncthreads();
  for (int i = threadIdx.x; i < counted * sort_digits; i += table_sort_threads) {
    if (counts[i] != 0) atomicAdd(sort.histogram(table, 0) + i, counts[i]);
  }
}

}  // namespace cuembed::detail::cuda

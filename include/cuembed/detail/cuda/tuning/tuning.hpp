// The tuning parameters of the gather-reduce and the sort. The compile-time ones have their values
// here; those of `Tuning` are chosen at run time from tuning_table.hpp.
#pragma once

#include <cstddef>

namespace cuembed::detail::cuda {

#if defined(__HIPCC__)
inline constexpr int warp_lanes = 64;
#else
inline constexpr int warp_lanes = 32;
#endif
/// The caches keep lines, and move them in sectors.
inline constexpr int line_bytes = 128;
inline constexpr int sector_bytes = 32;

/// The by-segment schedule. On an H100 it gained nothing from cache hints on the rows' loads.
struct SegmentTuning {
  /// The most bytes of a row that one warp takes; a wider row is cut into column slices.
  int slice_bytes;
  /// Each bag is split over more lane groups until the launch has `warps` warps. A bag gets at
  /// least `min_bag_lanes` lanes, which keeps the reads of its indices coalesced, and a column
  /// slice at least `min_slice_lanes`.
  int warps;
  int min_bag_lanes;
  int min_slice_lanes;
  /// The fewest row loads worth giving a lane. If a few long bags would give it more than
  /// `max_loads`, the by-chunk schedule runs instead.
  int min_loads;
  int max_loads;
  /// The most entries that a lane group stages in shared memory at once. That memory is taken from
  /// the L1 cache.
  int round;
  /// A warp takes several bags in turn, as long as the launch keeps this many warps.
  int turn_warps;
};

/// The by-thread schedule.
struct ThreadTuning {
  /// A row is cut into slices of between one and two times this many bytes. The second is for rows
  /// that are not whole cache lines, since each cut of those makes two slices read the same line.
  int slice_bytes;
  int misaligned_slice_bytes;
  /// Bags of more than `unsplit_bag` entries need `threads` threads to fill the GPU. Splitting
  /// the bags of the narrowest rows gains less, so `byte_threads` for each byte of a row will do.
  int unsplit_bag;
  int threads;
  int byte_threads;
  /// A 16-bit row that fits in a sector gains from wider loads only in bags up to this length.
  int short_bag;
  /// Rows of whole cache lines that fill their lane groups go by segment in bags up to the first
  /// length, and from the second on.
  int staged_short_bag;
  int long_bag;
};

/// The by-chunk schedule. On an H100, backward gained nothing from chunks that are balanced by
/// cost, from prefetching the gradient, or from slices of 128 or 512 bytes.
struct ChunkTuning {
  int slice_bytes;
  /// The most waves of warps; a wave is what the GPU holds at once.
  int waves;
  /// The row loads of a lane that justify another wave, and the fewest worth giving it.
  int wave_loads;
  int min_loads;
};

/// Jobs of several phases, such as the sort.
struct PhaseTuning {
  /// Up to these counts of positions, one block or one cluster does it all.
  int one_block;
  int one_cluster;
  /// The fewest positions worth giving a block of a cluster, and of a larger grid.
  int cluster_block_items;
  int grid_block_items;
  /// The fewest positions worth giving a lane.
  int min_items;
};

/// When the transpose sorts each table's entries by themselves.
struct TableSortTuning {
  /// The fewest keys of a set, and of a lone table.
  int set_keys;
  int lone_keys;
  /// The fewest keys of a feature, in the mean.
  int feature_keys;
  /// Each block adds up the entries of the tables before its own.
  int most_tables;
};

/// The least sizes at which the weights' gradient sorts its entries by row.
struct RowOrderTuning {
  int row_bytes;
  int table_megabytes;
  /// Of all the entries' rows.
  int read_megabytes;
};

/// A sort that runs concurrently with a forward's pooling.
struct OverlapTuning {
  /// With more keys, the two only get in each other's way.
  int max_keys;
  /// A set with more keys gains more from the sort by table, whose many launches cannot overlap.
  int max_set_keys;
  /// A pooling of this many bytes slows global memory so much that the sort prefers a cluster's
  /// shared memory.
  int busy_bytes;
};

/// What it costs to give a set's tables of different alignment the loads that each allows. The unit
/// is the time that one more narrow load adds to a forward on float32 tables, about 0.4 ps.
struct AlignmentTuning {
  /// For the launches of one more load width.
  int split_cost;
  /// For each byte of the output that is copied to or from its padded form.
  int padding_cost;
};

inline constexpr int sort_digit_bits = 8;
inline constexpr int sort_digits = 1 << sort_digit_bits;
/// The most blocks of a cluster, and the blocks of a grid that add their histograms into one.
inline constexpr int sort_group_blocks = 16;
inline constexpr int phase_max_blocks = sort_group_blocks * sort_group_blocks;
/// The sort of each table by itself: a block's threads, and the most pairs of its tile. Twice as
/// many threads spill registers, and take up to a quarter longer.
inline constexpr int table_sort_threads = 256;
inline constexpr int table_tile = 16 * table_sort_threads;

/// Plans use no more multiprocessors than this, so that scratch can be sized without a GPU.
inline constexpr int max_multiprocessors = phase_max_blocks;
/// Given as the count of multiprocessors, it asks for a plan with the most blocks that any GPU
/// could get.
inline constexpr int any_multiprocessors = 0;

/// The run-time tuning of one GPU. Plans depend only on this and on sizes, never on timing.
struct Tuning {
  /// The compute capability of the GPU that was measured: ten times its major version plus its
  /// minor.
  int capability;
  /// In the table, the count of the GPU that was measured. `fit_tuning` replaces it with that of
  /// the GPU that runs a call.
  int multiprocessors;
  /// Forward with bags of one length, in its two schedules, with CSR or COO bags, and of a table
  /// set.
  SegmentTuning fixed;
  ThreadTuning by_thread;
  ChunkTuning ragged;
  ChunkTuning features;
  /// Backward, and the optimizers' step.
  ChunkTuning backward;
  ChunkTuning update;
  /// The step of a set, in which each table reads only a few columns of the output gradient.
  ChunkTuning set_update;
  PhaseTuning sort;
  TableSortTuning table_sort;
  RowOrderTuning row_order;
  OverlapTuning overlap;
  AlignmentTuning alignment;
  /// Backward halves its column slices if one slice of the output gradient has more bytes than
  /// this, so that it stays in the L2 cache. It does not if half a slice has more than the second.
  int cached_bytes;
  int uncached_bytes;
  /// From rows of this many bytes on, a full gradient may clear only the rows that no entry names.
  int wide_row_bytes;
  /// For zeroing unused gradient rows, in the launch that joins the carries: the most warps, and
  /// the elements that are worth a thread.
  int finish_warps;
  int finish_elements;
  /// The most warps that look for bags that cross blocks.
  int bag_join_warps;
  /// A lone table's by-chunk forward takes one launch, not two or three, up to this many indices
  /// and bags.
  int one_launch_items;
};

/// The threads of a block of the by-thread schedule.
inline constexpr int bag_threads = 256;
inline constexpr int segment_block_warps = 2;
inline constexpr int segment_threads = segment_block_warps * warp_lanes;
inline constexpr int chunk_block_warps = 4;
inline constexpr int chunk_threads = chunk_block_warps * warp_lanes;
/// The most lanes in a group of the join launch.
inline constexpr int join_lanes = 16;
inline constexpr int join_threads = 128;

/// What is fixed when a kernel is compiled.
struct KernelShape {
  /// A lane's row loads in flight, in units of four.
  int quads_in_flight;
  /// Blocks for each multiprocessor, which caps the registers.
  int resident_blocks;
};

/// These two choose by the bytes of a lane's reducer state and of its load. Each shape is the
/// largest that hardly spills: a few spilled registers cost narrow rows a third of their speed.
constexpr KernelShape pick_segment_shape(std::size_t load, std::size_t state) {
  if (state > 32) return {1, state > 48 ? 12 : 16};
  return {load >= 8 ? 2 : 5, 16};
}

/// What the by-chunk schedule reduces.
enum class ChunkUse : unsigned char { bags, runs, updates };

constexpr KernelShape pick_chunk_shape(std::size_t state, ChunkUse use) {
  if (use == ChunkUse::updates) return {2, state > 16 ? 5 : 6};
  if (state > 32) return {1, state > 48 ? 4 : 6};
  if (use == ChunkUse::bags) return {2, state > 16 ? 6 : 7};
  return {2, state > 16 ? 7 : 8};
}

/// For sums with 16-byte loads where a lane has only four rows to load, so that only more warps
/// help.
inline constexpr KernelShape short_segment_shape{1, 20};
/// For sums of 4-bit codes, whose loads take half the registers. It gains 3% on a large table.
inline constexpr KernelShape nibble_segment_shape{4, 16};

}  // namespace cuembed::detail::cuda

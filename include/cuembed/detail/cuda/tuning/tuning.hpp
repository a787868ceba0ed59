// The numbers that shape the kernels' work. Those chosen at run time are in tuning_table.hpp.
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

/// The by-segment schedule.
struct SegmentTuning {
  /// The most bytes of a row that one warp takes; a wider row is cut into column slices.
  int slice_bytes;
  /// Bags are cut into parts until there are this many warps, or a bag has `min_bag_lanes`,
  /// which keeps the reads of its indices together.
  int warps;
  int min_bag_lanes;
  int min_slice_lanes;
  /// The fewest row loads worth giving a lane, and the most before few bags go by chunk.
  int min_loads;
  int max_loads;
  /// The most items that a group stages at once. Shared memory is taken from the L1 cache.
  int round;
  /// A warp takes several turns as long as this many warps remain.
  int turn_warps;
};

/// The by-chunk schedule.
struct ChunkTuning {
  int slice_bytes;
  /// The most waves of warps; a wave is what the GPU holds at once.
  int waves;
  /// The row loads of a lane that justify another wave, and the fewest worth giving it.
  int wave_loads;
  int min_loads;
};

/// Work in phases, such as the sort.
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

/// A sort with a pooling beside it.
struct OverlapTuning {
  /// With more keys, the two only get in each other's way.
  int max_keys;
  /// A pooling of this many bytes slows a grid's round trips, so the sort keeps to a cluster.
  int busy_bytes;
};

inline constexpr int sort_digit_bits = 8;
inline constexpr int sort_digits = 1 << sort_digit_bits;
/// The most blocks of a cluster, and those of a grid that add their digit counts up.
inline constexpr int sort_group_blocks = 16;
inline constexpr int phase_max_blocks = sort_group_blocks * sort_group_blocks;

/// Plans use no more multiprocessors than this, so that scratch can be sized without a GPU.
inline constexpr int max_multiprocessors = phase_max_blocks;
/// In place of a count, it asks for a plan with as many blocks as that of any GPU.
inline constexpr int any_multiprocessors = 0;

/// Every choice goes by sizes and the count of multiprocessors alone.
struct Tuning {
  /// Of the GPU that was measured: ten times its major version plus its minor.
  int capability;
  /// In the table, of that GPU too. `fit_tuning` puts in the count of the one that runs a call.
  int multiprocessors;
  SegmentTuning fixed;
  ChunkTuning ragged;
  ChunkTuning features;
  ChunkTuning backward;
  ChunkTuning update;
  PhaseTuning sort;
  OverlapTuning overlap;
  /// Backward halves its slices if one of the output gradient would be larger than this.
  int cached_bytes;
  /// The most warps that the join launch has for clearing, and the elements worth a thread.
  int finish_warps;
  int finish_elements;
};

inline constexpr int segment_block_warps = 2;
inline constexpr int segment_threads = segment_block_warps * warp_lanes;
inline constexpr int chunk_block_warps = 4;
inline constexpr int chunk_threads = chunk_block_warps * warp_lanes;
/// The most lanes in a group of the join launch.
inline constexpr int join_lanes = 16;
inline constexpr int join_threads = 128;

/// What is fixed when a kernel is compiled.
struct KernelShape {
  /// A lane keeps four times as many row loads in flight.
  int quads_in_flight;
  /// Blocks for each multiprocessor, which caps the registers.
  int resident_blocks;
};

/// These two go by the bytes of a lane's load and of its running state. Each shape is the fullest
/// that spills next to nothing: a few spilled registers cost narrow rows a third of their speed.
constexpr KernelShape pick_segment_shape(std::size_t load, std::size_t state) {
  if (state > 32) return {1, state > 48 ? 12 : 16};
  return {load >= 8 ? 2 : 5, 16};
}

constexpr KernelShape pick_chunk_shape(std::size_t load, std::size_t state, bool updates) {
  if (updates) return {1, state > 16 ? 5 : 6};
  if (state > 32) return {1, state > 48 ? 4 : 6};
  return {load == 16 ? 1 : 2, state > 16 ? 7 : 8};
}

/// For sums of full loads whose lanes have one quad at a time, where only more warps help.
inline constexpr KernelShape short_segment_shape{1, 20};
/// For sums of 4-bit codes, whose loads take half the registers. It gains 3% on a large table.
inline constexpr KernelShape nibble_segment_shape{4, 16};

}  // namespace cuembed::detail::cuda

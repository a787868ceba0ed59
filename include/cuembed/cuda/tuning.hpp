// The numbers that shape the kernels' work. They were chosen on an H100 over the benchmark suite,
// and depend on no device query, so that scratch can be sized without a GPU.
#pragma once

#include <cstddef>

namespace cuembed::detail::cuda {

inline constexpr int warp_lanes = 32;

/// The by-segment schedule.
struct SegmentTuning {
  /// The most bytes of a row that one warp takes; a wider row is cut into column slices.
  int slice_bytes;
  /// Finish a slice before starting the next, so that the caches hold more of its rows.
  bool slice_by_slice;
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
  bool slice_by_slice;
  /// The most waves of warps; a wave is what `multiprocessors` hold at once.
  int waves;
  /// The row loads of a lane that justify another wave, and the fewest worth giving it.
  int wave_loads;
  int min_loads;
  bool updates = false;
  int multiprocessors = 132;
};

/// Work in phases, such as the sort.
struct PhaseTuning {
  /// Up to here one block does it all.
  int one_block;
  /// The fewest positions worth giving one of several blocks.
  int min_stretch;
  int blocks;
  int threads;
};

inline constexpr int phase_max_blocks = 256;
inline constexpr int sort_digit_bits = 8;

struct Tuning {
  SegmentTuning fixed{256, true, 8192, 4, 8, 4, 64, 128, 8192};
  ChunkTuning ragged{256, true, 8, 96, 8};
  ChunkTuning features{256, true, 8, 64, 8};
  ChunkTuning backward{256, true, 8, 96, 8};
  ChunkTuning update{256, true, 8, 48, 8, true};
  /// Backward halves its slices if one of the output gradient would be larger than this.
  int cached_bytes = 24 << 20;
  /// The most warps that the join launch has for clearing, and the elements worth a thread.
  int finish_warps = 4224;
  int finish_elements = 256;
  PhaseTuning sort{4096, 2048, phase_max_blocks, 1024};
  /// Up to here, a sort with a pooling beside it leaves that half of each multiprocessor.
  int shared_sort_keys = 3 << 20;
  /// False launches the phases one by one, as on a device without cooperative launches.
  bool cooperative = true;
};

inline constexpr int segment_block_warps = 2;
inline constexpr int chunk_block_warps = 4;
/// The most lanes in a group of the join launch.
inline constexpr int join_lanes = 8;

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

template <class Reducer, class T, int N>
inline constexpr KernelShape segment_shape =
    pick_segment_shape(N * sizeof(T), sizeof(typename Reducer::template State<N>));

}  // namespace cuembed::detail::cuda

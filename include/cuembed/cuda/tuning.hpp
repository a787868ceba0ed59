// The numbers that shape the kernels' work. They were chosen on an H100 over the benchmark suite,
// and depend on no device query, so that scratch can be sized without a GPU.
#pragma once

namespace cuembed::detail::cuda {

inline constexpr int warp_lanes = 32;

/// How the gather-reduce engine cuts up one kind of work.
struct ReduceTuning {
  /// The most bytes of a row that one warp takes; a wider row is cut into column slices.
  int slice_bytes;
  /// About how many warps share a large input.
  int warps;
  /// The fewest row loads worth giving a lane.
  int min_loads;
  /// Finish a slice before starting the next, so that the slice's source stays in L2.
  bool slice_by_slice;
};

struct Tuning {
  ReduceTuning fixed{512, 4224 * 8, 8, false};
  ReduceTuning ragged{512, 4224 * 2, 8, false};
  ReduceTuning backward{256, 4224 * 2, 8, true};
  /// The most lanes in a group of the join launch, and the most warps it adds for clearing.
  int join_lanes = 8;
  int finish_warps = 4224;
  /// The fewest keys worth giving a block of the sort.
  int sort_min_keys = 2048;
  /// False launches the sort's phases one by one, as on a device without cooperative launches.
  bool cooperative = true;
};

inline constexpr int reduce_block_warps = 4;
inline constexpr int sort_max_blocks = 256;
inline constexpr int sort_digit_bits = 8;

}  // namespace cuembed::detail::cuda

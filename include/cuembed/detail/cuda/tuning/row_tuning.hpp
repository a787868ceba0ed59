// The numbers that shape the row copy and the matrix-vector product. They were chosen on an H100.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuembed/detail/cuda/tuning/tuning_table.hpp"

namespace cuembed::detail::cuda {

inline constexpr int copy_threads = 128;
/// Blocks for each multiprocessor, which caps the registers.
inline constexpr int copy_resident_blocks = 12;
/// The most bytes and pieces that a lane copies, and the most rows that it locates.
inline constexpr int copy_lane_bytes = 64;
inline constexpr int copy_lane_pieces = 16;
inline constexpr int copy_lane_rows = 4;

inline constexpr int gemv_threads = 256;
inline constexpr int gemv_resident_blocks = 4;
/// The loads that a lane has in flight. With more, their registers cost more than they gain.
inline constexpr int gemv_in_flight = 4;
/// The columns of the vector that shared memory holds at once.
inline constexpr int gemv_staged_columns = 4096;

struct GemvTuning {
  explicit GemvTuning(int multiprocessors)
      : wave_blocks(multiprocessors * gemv_resident_blocks),
        split_blocks(std::min(multiprocessors, measured_multiprocessors()) * gemv_resident_blocks) {
  }

  /// The blocks that run at once. They ask for their first loads before the previous kernel ends.
  int wave_blocks;
  /// The most blocks that splitting the sums makes. Scratch is sized without a GPU, so it stops at
  /// the largest GPU of the tuning table.
  int split_blocks;
  /// Up to `single_loads` loads in all, each gets a lane of its own, as only the latency counts. Up
  /// to `half_block_loads`, the blocks also have half the threads.
  std::int64_t single_loads = 96 << 10;
  std::int64_t half_block_loads = 16 << 10;
  /// A sum of up to this many rounds of loads is not split: they take about as long as the second
  /// launch would, a microsecond.
  int split_rounds = 4;
  /// The bytes of a row of a transposed matrix that a block takes, at least and by preference.
  int least_slice_bytes = 128;
  int slice_bytes = 512;
};

}  // namespace cuembed::detail::cuda

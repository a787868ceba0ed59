// How a matrix-vector product is spread over the GPU. Plain C++, so that scratch can be sized.
#pragma once

#include <algorithm>

#include "cuembed/detail/base/arena.hpp"
#include "cuembed/detail/cuda/reduce/plan.hpp"
#include "cuembed/detail/cuda/tuning/row_tuning.hpp"
#include "cuembed/detail/engine/scores.hpp"

namespace cuembed::detail::cuda {

/// The loads that a lane has in flight: a single one, several in one row, or one in each of several
/// rows.
enum class LoadPattern : std::uint8_t { single, along_row, across_rows };

/// Whether the vector is aligned for direct loads and has the matrix's type or that of the sums.
/// Any `other` is staged in shared memory.
enum class VectorForm : std::uint8_t { like_matrix, like_sums, other };

/// A block's threads form groups of `1 << lane_bits`, which read along a row of the matrix. A block
/// takes one tile of the results and one split of the vector.
struct GemvPlan {
  std::int64_t results = 0;
  int length = 0;
  int threads = gemv_threads;
  int lane_bits = 0;
  std::int64_t tiles = 0;
  Divisor splits = Divisor(1);
  int split_length = length;
  /// How many blocks may start while the previous kernel runs. They prefetch their first loads.
  unsigned early_blocks = 0;
  LoadPattern load_pattern = LoadPattern::along_row;
  /// Whether the vector goes through shared memory.
  bool staged = false;

  int groups() const { return threads >> lane_bits; }

  /// Splits the vector, in multiples of `round`, until the GPU is full.
  void split(const GemvTuning& tuning, int round) {
    const int rounds = ceil_div(length, round);
    if (rounds <= tuning.split_rounds || 2 * tiles > tuning.split_blocks) return;
    split_length = ceil_div(rounds, tuning.split_blocks / static_cast<int>(tiles)) * round;
    splits = Divisor(ceil_div(length, split_length));
  }
};

inline GemvPlan start_plan(const GemvTuning& tuning, ProductShape shape) {
  GemvPlan plan{shape.results, static_cast<int>(shape.length)};
  plan.early_blocks = tuning.wave_blocks;
  return plan;
}

/// Plans for loads of `columns` elements. Loads of under 16 bytes always use `across_rows`, in a
/// kernel that also has several in flight along each row.
inline GemvPlan plan_score_rows(const GemvTuning& tuning, ProductShape shape, int columns,
                                VectorForm vector = VectorForm::like_matrix) {
  GemvPlan plan = start_plan(tuning, shape);
  const std::int64_t pieces = shape.length / columns;
  const bool is_narrow = columns * shape.element_bytes < 16;
  plan.lane_bits = lane_bits_for(pieces, gemv_threads);
  const std::int64_t lanes = shape.results << plan.lane_bits;
  if (!is_narrow && vector == VectorForm::like_matrix && pieces <= warp_lanes &&
      lanes <= tuning.single_loads) {
    plan.load_pattern = LoadPattern::single;
    if (lanes <= tuning.half_block_loads) plan.threads /= 2;
  } else if (!is_narrow && pieces <= warp_lanes) {
    plan.load_pattern = LoadPattern::across_rows;
  } else {
    plan.lane_bits = lane_bits_for(ceil_div<std::int64_t>(pieces, gemv_in_flight), gemv_threads);
    // A vector of another type or alignment costs more to read, so a lane uses it for several rows,
    // if that leaves enough blocks to need no split.
    const bool shares = vector != VectorForm::like_matrix &&
                        2 * (shape.results / plan.groups() / gemv_in_flight) > tuning.wave_blocks;
    plan.load_pattern = is_narrow || shares ? LoadPattern::across_rows : LoadPattern::along_row;
  }
  const int block_rows =
      plan.groups() * (plan.load_pattern == LoadPattern::across_rows ? gemv_in_flight : 1);
  plan.tiles = ceil_div<std::int64_t>(shape.results, block_rows);
  plan.split(tuning, (gemv_in_flight * columns) << plan.lane_bits);
  // A vector that can be loaded directly is not staged: L1 served it faster at every shape from K =
  // 3 to 65,536.
  plan.staged = vector == VectorForm::other;
  return plan;
}

inline GemvPlan plan_score_columns(const GemvTuning& tuning, ProductShape shape, int columns) {
  GemvPlan plan = start_plan(tuning, shape);
  const std::int64_t pieces = shape.results / columns;
  const auto lanes_for = [&](int bytes) {
    return std::min(bytes / (columns * shape.element_bytes), gemv_threads);
  };
  // Wide slices if there are enough of them, or if the vector is too short for many groups.
  const bool has_many = pieces >= std::int64_t{tuning.wave_blocks} * lanes_for(tuning.slice_bytes);
  const int groups = 1 << lane_bits_for(ceil_div(plan.length, gemv_in_flight), gemv_threads);
  const int lanes = lanes_for(has_many ? tuning.slice_bytes : tuning.least_slice_bytes);
  plan.lane_bits = lane_bits_for(pieces, std::max(lanes, gemv_threads / groups));
  plan.tiles = ceil_div<std::int64_t>(pieces, 1 << plan.lane_bits);
  plan.split(tuning, gemv_in_flight * plan.groups());
  return plan;
}

/// The scratch is enough for every GPU, and for every load width, since the width depends on the
/// addresses.
inline std::size_t gemv_scratch(InMatrix matrix, bool transposed) {
  const ProductShape shape = product_shape(matrix, transposed);
  if (shape.is_empty()) return 0;
  const GemvTuning tuning(measured_multiprocessors());
  std::int64_t splits = 1;
  for (const int access : {1, 2, 16}) {
    const int columns = columns_per_lane(access, shape.element_bytes);
    if (matrix.width % columns != 0) continue;
    const GemvPlan plan = transposed ? plan_score_columns(tuning, shape, columns)
                                     : plan_score_rows(tuning, shape, columns);
    splits = std::max<std::int64_t>(splits, plan.splits.value());
  }
  Arena arena;
  if (splits > 1) arena.take<char>(shape.results * splits * std::max(shape.element_bytes, 4));
  return arena.bytes_needed();
}

}  // namespace cuembed::detail::cuda

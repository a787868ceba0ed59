// The plan and the scratch of a launch with several parts. This is plain C++, so that scratch can
// be sized without nvcc or a device.
#pragma once

#include "cuembed/detail/cuda/scratch/engines.hpp"
#include "cuembed/detail/engine/parts.hpp"

namespace cuembed::detail::cuda {

/// A launch has one load width. This estimates the time that parts aligned for `wide` columns lose
/// by loading `narrow` ones, in the unit of `AlignmentTuning`. On an H200, such a load cost twice
/// as much for 16-bit numbers as for float32, and four times as much in backward as in forward.
inline double narrow_load_cost(const PartsShape& shape, bool is_forward, int narrow, int wide) {
  const int bytes = shape.element_bytes;
  const double elements =
      static_cast<double>(shape.items) * static_cast<double>(shape.total_width) / shape.count;
  const double extra_loads =
      elements / columns_per_lane(narrow, bytes) - elements / columns_per_lane(wide, bytes);
  return extra_loads * (bytes == 2 ? 2 : 1) * (is_forward ? 1 : 4);
}

inline int widest_access_of(const PartsShape& shape) {
  return 1 << (bit_width(shape.access_widths) - 1);
}

enum class Pass : std::uint8_t {
  forward,
  backward,
  /// A backward that only sums each row's squares.
  norms,
  update,
  /// An update whose rule has row state takes each row in one slice if that is possible.
  update_whole_rows,
  /// Otherwise this pass comes first, and only sums each row's squares.
  row_squares,
};

/// The device shares `blocks` out among the parts, and gives each at least one for each slice.
struct PartsPlan {
  PartsShape shape;
  int slice_bytes;
  int blocks;
  Pass pass;

  /// Whether one block takes all of a chunk's slices in turn, to sum a row's squares in order.
  CUEMBED_HD bool is_serial() const { return pass == Pass::norms || pass == Pass::row_squares; }
  bool takes_whole_rows() const { return pass == Pass::norms || pass > Pass::update; }

  /// The slices that count as one, when the blocks are shared out.
  CUEMBED_HD int slices_at_once() const { return is_serial() ? 8 : 1; }

  /// The most columns that a block carries.
  CUEMBED_HD std::int64_t block_columns() const {
    return smaller<std::int64_t>(shape.max_width,
                                 slices_at_once() * slice_bytes / shape.element_bytes);
  }

  /// For loads of that many columns.
  int slice_lanes(int columns) const {
    return std::min(slice_bytes / (columns * shape.element_bytes), warp_lanes);
  }
  std::int64_t most_blocks(int columns) const {
    return blocks + shape.count +
           shape.total_width / (std::int64_t{columns} * slice_lanes(columns));
  }
};

inline PartsPlan plan_parts(const Tuning& tuning, const PartsShape& shape, Pass pass) {
  ChunkWork work{tuning.backward, tuning.multiprocessors, ChunkUse::runs};
  if (pass == Pass::forward) work = {tuning.features, tuning.multiprocessors, ChunkUse::bags};
  if (pass >= Pass::update) work = {tuning.update, tuning.multiprocessors, ChunkUse::updates};
  if (pass >= Pass::update && shape.count > 1 && shape.sizes == nullptr)
    work.tuning = tuning.set_update;
  if (pass == Pass::row_squares) work.tuning.waves = 1;
  const auto mean_width = ceil_div<std::int64_t>(shape.total_width, shape.count);
  const RowShape mean{round_up<std::int64_t>(mean_width, 16 / shape.element_bytes),
                      shape.element_bytes, shape.is_quantized};
  PartsPlan plan{shape, mean.slice_scale() * work.tuning.slice_bytes, 0, pass};
  if (plan.takes_whole_rows()) plan.slice_bytes = 16 * warp_lanes;
  if (shape.sizes == nullptr) {
    plan.blocks = static_cast<int>(plan_chunks(work, shape.items, mean).all_blocks());
  } else {
    for (int p = 0; p < shape.count; ++p)
      plan.blocks += plan_parts(tuning, shape.alone(p), pass).blocks;
  }
  return plan;
}

/// Room for any kernel's description of a part.
struct alignas(16) JobSpace {
  char bytes[768];
};

template <class State>
struct PartsScratch {
  JobSpace* jobs;
  std::uint32_t* block_ends;
  /// With `PartsShape::sizes`, the blocks that the host has planned for each part.
  int* planned_blocks;
  Carries<State> carries;
  void* squares;
  /// The mark after these arrays.
  std::size_t end;
};

/// For states of N columns. It is handed out again afterwards, so launch what uses it at once.
template <class State, class Memory>
PartsScratch<State> borrow_parts_scratch(Memory& memory, const PartsPlan& plan, int columns) {
  const PartsShape& shape = plan.shape;
  const std::int64_t states = (plan.blocks * plan.block_columns() + shape.total_width) / columns;
  const std::size_t lasting = memory.mark();
  const PartsScratch<State> scratch{
      memory.template take<JobSpace>(shape.count),
      memory.template take<std::uint32_t>(shape.count),
      shape.sizes != nullptr ? memory.template take<int>(shape.count) : nullptr,
      {memory.template take<State>(states), memory.template take<State>(states),
       memory.template take<std::uint32_t>(plan.most_blocks(columns)), 0},
      memory.template take<char>(
          plan.pass == Pass::row_squares ? shape.items * std::max(shape.element_bytes, 4) : 0),
      memory.mark()};
  memory.rewind(lasting);
  return scratch;
}

/// Counts enough for a pass on any device.
template <template <class> class Reducer>
void count_parts(Arena& arena, const PartsShape& shape, Pass pass) {
  for (const Tuning& tuning : tuning_table()) {
    const PartsPlan plan = plan_parts(fit_tuning(tuning, any_multiprocessors), shape, pass);
    if (shape.element_bytes == 8) {
      borrow_parts_scratch<typename Reducer<double>::template State<1>>(arena, plan, 1);
    } else {
      borrow_parts_scratch<typename Reducer<float>::template State<1>>(arena, plan, 1);
    }
  }
}

inline void count_update(Arena& arena, const PartsShape& shape) {
  count_parts<Sum>(arena, shape, Pass::update_whole_rows);
  // Misaligned rows take a lane for each column.
  if (shape.max_width > warp_lanes) count_parts<Sum>(arena, shape, Pass::row_squares);
}

}  // namespace cuembed::detail::cuda

// How a gather-reduce is spread over the GPU. A plan depends on sizes, the element type and the
// GPU, never on addresses, so equal inputs are summed in the same order wherever they lie.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "cuembed/detail/base/divisor.hpp"
#include "cuembed/detail/base/lookups.hpp"
#include "cuembed/detail/cuda/tuning/tuning_table.hpp"

namespace cuembed::detail::cuda {

/// A lane stages up to this many items at once, and fetches staged items in fours.
inline constexpr int lane_items = 4;
inline constexpr int quad_items = 4;

/// The columns that a lane loads at once: 16 bytes, else a pair, else one.
inline int columns_per_lane(int access_width, int element_bytes) {
  const int full = 16 / element_bytes;
  return access_width >= full ? full : std::min(access_width, 2);
}

/// The log2 of the lanes that a row of `pieces` loads takes.
CUEMBED_HD int lane_bits_for(std::int64_t pieces, int most_lanes = warp_lanes) {
  return bit_width(larger<std::int64_t>(smaller<std::int64_t>(pieces, most_lanes), 1) - 1);
}

struct RowShape {
  std::int64_t width;
  int element_bytes;
  bool is_quantized = false;

  /// Quantized rows get slices twice as wide, since their codes take half the planned bytes or
  /// less, and each slice reads the row's scale and bias again.
  int slice_scale() const { return is_quantized ? 2 : 1; }

  /// The loads that an aligned row takes.
  std::int64_t pieces() const {
    return width / columns_per_lane(static_cast<int>(widest_access(width)), element_bytes);
  }

  /// Forward takes a row of less than two slices whole, since the remainder would cost as much as a
  /// full slice.
  int forward_slice(int slice_bytes) const {
    const int two_slices = 2 * slice_bytes;
    return width * element_bytes < two_slices ? two_slices : slice_bytes;
  }

  int lane_bits(int slice_bytes) const {
    const auto piece_bytes = static_cast<int>(width / pieces()) * element_bytes;
    return lane_bits_for(pieces(), std::min(slice_scale() * slice_bytes / piece_bytes, warp_lanes));
  }
};

/// A warp's lanes form groups of `1 << lane_bits`, and a group reads one row at a time. A row that
/// needs more lanes is cut into column slices, each with `blocks` blocks of its own. A slice is
/// finished before the next starts, so that the caches hold more of its rows.
struct SlicedGrid {
  int lane_bits = 0;
  int blocks = 0;
  /// With this, one block takes all the slices in turn.
  bool is_serial = false;

  /// The loads that a row takes.
  int pieces = 0;
  Divisor slice_blocks = Divisor(1);

  /// Call this last. The width of a load depends on the addresses, which the rest of a plan must
  /// not.
  CUEMBED_HD void cut_row(std::int64_t row_pieces) {
    pieces = static_cast<int>(row_pieces);
    slice_blocks = Divisor(blocks);
  }

  int groups() const { return warp_lanes >> lane_bits; }
  CUEMBED_HD std::int64_t slices() const { return (pieces + (1 << lane_bits) - 1) >> lane_bits; }
  CUEMBED_HD std::int64_t all_blocks() const { return is_serial ? blocks : blocks * slices(); }
};

inline SlicedGrid slice_rows(RowShape row, int slice_bytes) {
  SlicedGrid grid;
  grid.lane_bits = row.lane_bits(slice_bytes);
  grid.cut_row(row.pieces());
  return grid;
}

/// A bag is cut into `1 << split_bits` splits for neighbouring lane groups, so a warp takes `1 <<
/// turn_bag_bits` bags in one turn. A long split is staged in several rounds. For short ones, one
/// round stages several turns.
struct SegmentPlan {
  SlicedGrid grid;
  int split_bits = 0;
  int turn_bag_bits = 0;
  /// A split's length, and the most of it that is staged at once. Both are rounded up to whole
  /// quads.
  int split_slots = 0;
  int round = 0;
  int turns = 1;
  int warp_quads = 0;
  int turn_multiplier = 0;

  /// Divides a slot of a round by `split_slots`.
  CUEMBED_HD int turn_of(int slot) const { return (slot * turn_multiplier) >> 16; }
};

/// Returns nothing unless the bags have one length, and are many enough to fill the GPU.
inline std::optional<SegmentPlan> plan_by_segment(const Tuning& all_tuning, const Lookups& lookups,
                                                  RowShape row) {
  if (lookups.layout != Layout::fixed || lookups.nnz == 0) return {};
  const SegmentTuning& tuning = all_tuning.fixed;
  SegmentPlan plan;
  SlicedGrid& grid = plan.grid = slice_rows(row, row.forward_slice(tuning.slice_bytes));
  const auto split_length = [&] {
    return ceil_div<std::int64_t>(lookups.hotness, 1 << plan.split_bits);
  };
  const auto slice_turns = [&] {
    return ceil_div<std::int64_t>(std::int64_t{lookups.batch} << plan.split_bits, grid.groups());
  };
  const auto has_few_warps = [&] { return slice_turns() * grid.slices() < tuning.warps; };

  while (split_length() / 2 >= tuning.min_loads &&
         (has_few_warps() || 1 << (grid.lane_bits + plan.split_bits) < tuning.min_bag_lanes)) {
    if (1 << plan.split_bits == grid.groups()) {
      // Narrower slices make room for more splits.
      if (1 << grid.lane_bits <= tuning.min_slice_lanes) break;
      --grid.lane_bits;
    }
    ++plan.split_bits;
  }
  if (has_few_warps() && split_length() > tuning.max_loads) return {};

  plan.turn_bag_bits = bit_width(grid.groups() - 1) - plan.split_bits;
  plan.split_slots = static_cast<int>(round_up<std::int64_t>(split_length(), quad_items));
  const int most_slots = std::min(lane_items << grid.lane_bits, tuning.round);
  plan.round = std::min(plan.split_slots, most_slots);
  plan.turns = static_cast<int>(std::clamp<std::int64_t>(
      slice_turns() * grid.slices() / tuning.turn_warps, 1, most_slots / plan.round));
  plan.warp_quads = plan.turns * plan.round / quad_items * grid.groups();
  plan.turn_multiplier = plan.turns > 1 ? ceil_div(1 << 16, plan.split_slots) : 0;
  grid.blocks = static_cast<int>(
      ceil_div<std::int64_t>(slice_turns(), std::int64_t{plan.turns} * segment_block_warps));
  return plan;
}

/// One use of the by-chunk schedule.
struct ChunkWork {
  ChunkTuning tuning;
  int multiprocessors;
  bool updates = false;
};

/// The device cuts the items into equal chunks, one for each warp.
inline SlicedGrid plan_chunks(const ChunkWork& work, std::int64_t items, RowShape row) {
  const ChunkTuning& tuning = work.tuning;
  SlicedGrid grid = slice_rows(row, tuning.slice_bytes);
  const std::int64_t slices = grid.slices();
  const std::int64_t loads = ceil_div<std::int64_t>(items * slices, grid.groups());
  const std::int64_t columns = row.width / row.pieces();
  const KernelShape shape = pick_chunk_shape(
      columns * row.element_bytes, columns * std::max(row.element_bytes, 4), work.updates);
  const bool is_bound = work.multiprocessors == any_multiprocessors;
  const std::int64_t wave = std::int64_t{is_bound ? max_multiprocessors : work.multiprocessors} *
                            shape.resident_blocks * chunk_block_warps;
  // The plan has whole waves of warps: one, unless that makes the chunks long. The bound for sizing
  // scratch does not round down, since a smaller GPU may lose less by its rounding.
  const std::int64_t wanted = loads / tuning.wave_loads;
  const std::int64_t whole = is_bound ? wanted : wanted / wave * wave;
  const std::int64_t warps =
      std::min(std::clamp(whole, wave, tuning.waves * wave), loads / tuning.min_loads);
  grid.blocks = static_cast<int>(std::max<std::int64_t>(warps / (slices * chunk_block_warps), 1));
  return grid;
}

/// Each bag's end is an item too.
inline SlicedGrid plan_bag_chunks(const Tuning& tuning, const Lookups& lookups, RowShape row) {
  ChunkWork chunks{tuning.ragged, tuning.multiprocessors};
  chunks.tuning.slice_bytes = row.forward_slice(chunks.tuning.slice_bytes);
  return plan_chunks(chunks, std::int64_t{lookups.expected_nnz} + lookups.batch, row);
}

/// With `source_rows` of 0 the plan has the most blocks, so scratch is sized for that.
inline SlicedGrid plan_run_chunks(const Tuning& tuning, std::int64_t entries,
                                  std::int64_t source_rows, RowShape row) {
  ChunkWork chunks{tuning.backward, tuning.multiprocessors};
  const SlicedGrid wide = plan_chunks(chunks, entries, row);
  if (source_rows * chunks.tuning.slice_bytes <= tuning.cached_bytes) return wide;
  chunks.tuning.slice_bytes /= 2;
  SlicedGrid narrow = plan_chunks(chunks, entries, row);
  narrow.blocks = std::min(narrow.blocks, wide.blocks);
  return narrow;
}

}  // namespace cuembed::detail::cuda

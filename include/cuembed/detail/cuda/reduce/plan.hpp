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
  /// With this, the slices of a chunk are launched side by side instead.
  bool interleaves = false;

  /// The loads that a row takes.
  int pieces = 0;
  Divisor slice_blocks = Divisor(1);
  /// 2^64 over the chunks of a slice, rounded up, which spares each warp a division.
  std::uint64_t chunk_fraction = 0;

  /// Call this last. The width of a load depends on the addresses, which the rest of a plan must
  /// not.
  CUEMBED_HD void cut_row(std::int64_t row_pieces) {
    pieces = static_cast<int>(row_pieces);
    slice_blocks = Divisor(blocks);
    chunk_fraction = UINT64_MAX / (std::uint64_t{slice_blocks.value()} * chunk_block_warps) + 1;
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
  /// Whether the by-thread schedule is the better one. No bag is split then, so that both schedules
  /// give the same bits.
  bool prefers_threads = false;

  /// Divides a slot of a round by `split_slots`.
  CUEMBED_HD int turn_of(int slot) const { return (slot * turn_multiplier) >> 16; }
};

/// Staging wins where its lane groups are full and the bags are either very short or long. Only it
/// can split a few long bags, and it reads weights and a quantized row's tail once for all lanes.
inline bool prefers_threads(const ThreadTuning& tuning, const Lookups& lookups, RowShape row,
                            const SlicedGrid& staged) {
  if (lookups.weights || row.is_quantized) return false;
  const std::int64_t row_bytes = row.width * row.element_bytes;
  const bool fills_groups =
      row_bytes % line_bytes == 0 && 5 * row.pieces() >= 4 * (staged.slices() << staged.lane_bits);
  if (fills_groups &&
      (lookups.hotness <= tuning.staged_short_bag || lookups.hotness >= tuning.long_bag))
    return false;
  return lookups.hotness <= tuning.unsplit_bag ||
         lookups.batch * row.pieces() >=
             std::min<std::int64_t>(tuning.threads, tuning.byte_threads * row_bytes);
}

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

  plan.prefers_threads = prefers_threads(all_tuning.by_thread, lookups, row, grid);
  while (!plan.prefers_threads && split_length() / 2 >= tuning.min_loads &&
         (has_few_warps() || 1 << (grid.lane_bits + plan.split_bits) < tuning.min_bag_lanes)) {
    if (1 << plan.split_bits == grid.groups()) {
      // Narrower slices make room for more splits.
      if (1 << grid.lane_bits <= tuning.min_slice_lanes) break;
      --grid.lane_bits;
    }
    ++plan.split_bits;
  }
  if (!plan.prefers_threads && has_few_warps() && split_length() > tuning.max_loads) return {};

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

/// The by-thread schedule cuts a row into equal slices, of as many lanes as they need.
struct ThreadPlan {
  Divisor lanes;
  Divisor slice_blocks;

  ThreadPlan(const ThreadTuning& tuning, std::int64_t bags, std::int64_t pieces, int piece_bytes) {
    const std::int64_t row_bytes = pieces * piece_bytes;
    const int slice_bytes =
        row_bytes % line_bytes == 0 ? tuning.slice_bytes : tuning.misaligned_slice_bytes;
    lanes = Divisor(ceil_div(pieces, std::max<std::int64_t>(row_bytes / slice_bytes, 1)));
    slice_blocks = Divisor(ceil_div<std::int64_t>(bags * lanes.value(), bag_threads));
  }

  std::int64_t blocks(std::int64_t pieces) const {
    return slice_blocks.value() * ceil_div<std::int64_t>(pieces, lanes.value());
  }
};

/// One use of the by-chunk schedule.
struct ChunkWork {
  ChunkTuning tuning;
  int multiprocessors;
  ChunkUse use;
};

/// The device cuts the items into equal chunks, one for each warp.
inline SlicedGrid plan_chunks(const ChunkWork& work, std::int64_t items, RowShape row) {
  const ChunkTuning& tuning = work.tuning;
  SlicedGrid grid = slice_rows(row, tuning.slice_bytes);
  const std::int64_t slices = grid.slices();
  const std::int64_t loads = ceil_div<std::int64_t>(items * slices, grid.groups());
  const std::int64_t columns = row.width / row.pieces();
  const KernelShape shape = pick_chunk_shape(columns * std::max(row.element_bytes, 4), work.use);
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

/// Each bag counts as one more item.
inline SlicedGrid plan_bag_chunks(const Tuning& tuning, const Lookups& lookups, RowShape row) {
  ChunkWork chunks{tuning.ragged, tuning.multiprocessors, ChunkUse::bags};
  chunks.tuning.slice_bytes = row.forward_slice(chunks.tuning.slice_bytes);
  return plan_chunks(chunks, std::int64_t{lookups.expected_nnz} + lookups.batch, row);
}

/// The slices of a misaligned row share cache lines, which are slow to write in two halves. So they
/// run side by side, unless the rows are wide and only single slices of the source fit in the
/// cache.
CUEMBED_HD bool interleaves_slices(std::int64_t row_bytes, bool source_is_cached) {
  return row_bytes % line_bytes != 0 && (row_bytes < 4 * line_bytes || source_is_cached);
}

/// With `source_rows` of 0 the plan has the most blocks, so scratch is sized for that.
inline SlicedGrid plan_run_chunks(const Tuning& tuning, std::int64_t entries,
                                  std::int64_t source_rows, RowShape row) {
  ChunkWork chunks{tuning.backward, tuning.multiprocessors, ChunkUse::runs};
  SlicedGrid wide = plan_chunks(chunks, entries, row);
  const std::int64_t row_bytes = row.width * row.element_bytes;
  wide.interleaves =
      interleaves_slices(row_bytes, source_rows <= tuning.uncached_bytes / row_bytes);
  if (wide.interleaves) return wide;
  if (source_rows * chunks.tuning.slice_bytes <= tuning.cached_bytes) return wide;
  // If even half a slice is far too large for the cache, narrower slices would only add passes.
  const int half = chunks.tuning.slice_bytes / 2;
  if (source_rows * half > tuning.uncached_bytes) return wide;
  chunks.tuning.slice_bytes = half;
  SlicedGrid narrow = plan_chunks(chunks, entries, row);
  narrow.blocks = std::min(narrow.blocks, wide.blocks);
  return narrow;
}

}  // namespace cuembed::detail::cuda

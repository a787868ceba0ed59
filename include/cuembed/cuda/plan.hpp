// How a gather-reduce is spread over the GPU. A plan depends only on sizes and the element type,
// never on addresses, so equal inputs are summed in the same order wherever they lie.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuembed/core/lookups.hpp"
#include "cuembed/cuda/tuning.hpp"

namespace cuembed::detail::cuda {

struct RowShape {
  std::int64_t width;
  int element_bytes;
};

/// The columns that a lane loads at once: 16 bytes, else a pair, else one.
inline int columns_per_lane(int access_width, int element_bytes) {
  const int full = 16 / element_bytes;
  return access_width >= full ? full : std::min(access_width, 2);
}

/// The log2 of the lanes that a row of `pieces` loads takes.
inline int lane_bits_for(std::int64_t pieces, int most_lanes = warp_lanes) {
  return bit_width(std::clamp<std::int64_t>(pieces, 1, most_lanes) - 1);
}

/// Each warp takes a chunk of consecutive items in one column slice. Its lanes form groups of
/// `1 << lane_bits`, and a group reads one row at a time.
struct ReducePlan {
  int lane_bits = 0;
  /// For each slice.
  int blocks = 0;
  /// The by-segment schedule: a chunk is this many items, all whole bags. With 0, the by-chunk
  /// schedule, the device cuts equal chunks and segments cross them.
  std::uint32_t whole_bag_items = 0;
  bool slice_by_slice = false;

  CUEMBED_HD bool has_carries() const { return whole_bag_items == 0; }
};

/// `hotness` is 0 unless all segments have that length.
inline ReducePlan plan_reduce(const ReduceTuning& tuning, std::int64_t items, std::int64_t hotness,
                              RowShape row) {
  const int columns =
      columns_per_lane(static_cast<int>(widest_access(row.width)), row.element_bytes);
  const std::int64_t pieces = row.width / columns;
  const int slice_lanes = tuning.slice_bytes / (columns * row.element_bytes);

  ReducePlan plan;
  plan.slice_by_slice = tuning.slice_by_slice;
  plan.lane_bits = lane_bits_for(pieces, std::min(slice_lanes, warp_lanes));
  const auto groups = [&] { return std::int64_t{warp_lanes >> plan.lane_bits}; };
  const auto even_share = [&] {
    const auto slices = ceil_div<std::int64_t>(pieces, 1 << plan.lane_bits);
    return std::max(ceil_div<std::int64_t>(items * slices, tuning.warps),
                    tuning.min_loads * groups());
  };

  // A few long bags: narrower slices put more lanes on each.
  constexpr int narrowest_lane_bits = 3;
  while (hotness > 2 * even_share() && plan.lane_bits > narrowest_lane_bits) --plan.lane_bits;

  std::int64_t chunk = even_share();
  if (hotness > 0 && hotness <= 4 * chunk) {
    chunk = std::max<std::int64_t>(chunk / hotness, 1) * hotness;
    plan.whole_bag_items = static_cast<std::uint32_t>(std::min(chunk, std::max(items, hotness)));
  }
  plan.blocks =
      static_cast<int>(std::max<std::int64_t>(ceil_div(items, chunk * reduce_block_warps), 1));
  return plan;
}

inline ReducePlan plan_reduce(const Tuning& tuning, const Lookups& lookups, RowShape row) {
  if (lookups.layout == Layout::fixed) {
    return plan_reduce(tuning.fixed, lookups.nnz, lookups.hotness, row);
  }
  return plan_reduce(tuning.ragged, std::int64_t{lookups.nnz} + lookups.batch, 0, row);
}

}  // namespace cuembed::detail::cuda

// The segments of a gather-reduce as one stream of items, which a warp reads a round at a time.
//
// An item names a source row, and may end a segment. A stream has:
//   size()                          a measure of its work, known on the device
//   seek(chunk, groups, slice)      a cursor for one warp's share of the work
//   read<Weight>(cursor)            the next round; lane l gets items l, l + 32, ...
//   finish(threads)                 other work that all the stream's blocks do once
//
// A cursor says whether it `is_done()`, and whether its first segment `may_have_begun` earlier.
#pragma once

#include <cstdint>

#include "cuembed/detail/cuda/reduce/staging.cuh"

namespace cuembed::detail::cuda {

inline constexpr int round_items = lane_items * warp_lanes;
inline constexpr std::uint32_t no_segment = 0xffffffffU;
/// Stands for the head of a share of the items that begins where a segment does. No segment has
/// this number.
inline constexpr std::uint32_t no_head = no_segment - 1;

__device__ inline bool is_segment(std::uint32_t head) { return head < no_head; }

__device__ inline bool names_any(const vec<std::uint32_t, quad_items>& segments) {
  return (segments[0] & segments[1] & segments[2] & segments[3]) != no_segment;
}

/// One of several equal chunks.
struct Chunk {
  std::uint32_t number;
  /// See `SlicedGrid::chunk_fraction`.
  std::uint64_t fraction;

  /// Where chunk `i` begins, of chunks that add up to `whole`.
  __device__ std::uint32_t start(std::uint32_t i, std::uint32_t whole) const {
    return static_cast<std::uint32_t>(__umul64hi(std::uint64_t{i} * whole, fraction));
  }
};

/// A cursor over sorted entries, each of which is one item.
struct EntryCursor {
  std::uint32_t next;
  std::uint32_t last;
  bool names_rows;  // one slice is enough to write a compressed gradient's rows

  /// A chunk of `all` entries gives each lane group whole quads.
  __device__ static EntryCursor of(Chunk chunk, std::uint32_t all, LaneGroups groups,
                                   bool names_rows) {
    const std::uint32_t unit = groups.count() * quad_items;
    const std::uint32_t length = (chunk.start(1, all - min(all, 1U)) + unit) & -unit;
    const auto first = static_cast<std::uint32_t>(
        smaller<std::uint64_t>(std::uint64_t{length} * chunk.number, all));
    return {first, first + min(length, all - first), names_rows};
  }

  __device__ bool is_done() const { return next >= last; }
  __device__ static bool may_have_begun() { return true; }
  /// The entries of the next round.
  __device__ int count() const {
    return static_cast<int>(min(last - next, std::uint32_t{round_items}));
  }
};

using LanePositions = vec<std::int32_t, lane_items>;

template <class Weight>
struct LaneItems : LaneEntries<Weight, lane_items> {
  /// The items of the whole round.
  int count;
  vec<std::uint32_t, lane_items> ends = vec<std::uint32_t, lane_items>::filled(no_segment);
};

/// Returns this lane's share of `count` consecutive positions, and -1 for those past them.
__device__ inline LanePositions consecutive_positions(std::uint32_t first, int count,
                                                      int lane = lane_id()) {
  LanePositions positions;
  CUEMBED_UNROLL
  for (int j = 0; j < lane_items; ++j) {
    const int i = j * warp_lanes + lane;
    positions[j] = i < count ? static_cast<std::int32_t>(first + i) : -1;
  }
  return positions;
}

}  // namespace cuembed::detail::cuda

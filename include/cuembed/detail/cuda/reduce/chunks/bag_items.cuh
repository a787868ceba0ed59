// Bags as a stream of items. See item_streams.cuh.
//
// The work is shared out along a merge path, on which a bag takes one step for each index and one
// more, so that empty bags count too. A cut that falls near an end of its bag moves there.
// So only long bags cross chunks, and a batch without any needs no join.
//
// With bad offsets the items mean nothing, and two bags may race to end at the same one. But all
// stay in range, and no chunk grows much.
#pragma once

#include "cuembed/detail/cuda/reduce/chunks/item_streams.cuh"
#include "cuembed/detail/cuda/runtime/bag_starts.cuh"

namespace cuembed::detail::cuda {

/// A round of bags.
template <class Weight>
struct LaneBags : LaneEntries<Weight, lane_items> {
  int count;
  /// The round finishes `bags` bags from `first_bag` on, of which lane l has l, l + 32, ...
  std::uint32_t first_bag;
  int bags;
  /// A bit for each of this lane's bags that is empty, and so has no item to end it.
  unsigned empty_bags;
};

struct BagItems {
  /// A bag, and a position in it.
  struct Cut {
    std::uint32_t bag;
    std::uint32_t position;
  };

  struct Cursor {
    Cut next;
    /// The bags that end in the rest of the chunk, and its indices.
    int bags;
    int indices;
    bool begins_in_bag;

    __device__ bool is_done() const { return (bags | indices) == 0; }
    __device__ bool may_have_begun() const { return begins_in_bag; }
  };

  Lookups lookups;
  Reporter report;
  BagStarts starts = BagStarts(lookups);

  __device__ std::uint32_t size() const {
    return max(static_cast<int>(starts[lookups.batch] - starts[0]), 0) + lookups.batch;
  }

  /// Half of the warp finds the chunk's start, and the other half its end.
  __device__ __forceinline__ Cursor seek(Chunk chunk, LaneGroups /*groups*/, int /*slice*/) const {
    const std::uint32_t own_chunk = chunk.number + lane_id() / half_lanes;
    const auto share_of = [&](std::uint32_t whole) { return chunk.start(own_chunk, whole); };
    const std::uint32_t batch = lookups.batch;
    const std::uint32_t guess = share_of(batch);
    const std::uint32_t first = starts[0];
    const std::uint32_t end = max(starts[batch], first);
    const std::uint32_t steps = end - first + batch;
    const std::uint32_t goal = first + share_of(steps);
    const Bracket found = search(goal, guess, {{0, first}, {batch, end}});

    // A cut that moved further would unbalance the chunks by more than a join costs.
    const std::uint32_t length = chunk.start(1, steps);
    const std::uint32_t reach = max(length / 8, std::uint32_t{warp_lanes});
    const std::uint32_t position = min(goal - found.low.bag, found.high.position);
    const std::uint32_t behind = position - found.low.position;
    const std::uint32_t ahead = found.high.position - position;
    const bool is_in_bag = min(behind, ahead) > reach;
    Cut own = ahead < behind || goal == end + batch ? found.high : found.low;
    if (is_in_bag) own = {found.low.bag, position};

    const Cut from = from_lane(own, 0);
    const Cut to = from_lane(own, half_lanes);
    // Only bad offsets reach this limit.
    const auto limited = [&](std::uint32_t count) {
      return static_cast<int>(min(max(static_cast<int>(count), 0) + 0U, length + 2 * reach + 4));
    };
    return {from, limited(to.bag - from.bag), limited(to.position - from.position),
            (__ballot_sync(all_lanes, is_in_bag) & 1U) != 0};
  }

  /// Only a launch with a single job calls this. The plan of any other checks the offsets.
  __device__ void finish(GridStride /*threads*/) const { check_bags(lookups, report); }

  /// The lane that reads a bag's end is not the one that reads its last index. So the ends are not
  /// returned, but given to `mark_end(item, bag)`.
  template <class Weight, class MarkEnd>
  __device__ __forceinline__ LaneBags<Weight> read(Cursor& cursor, const MarkEnd& mark_end) const {
    const int lane = opaque(lane_id());
    const Cut from = cursor.next;
    LaneBags<Weight> items;
    items.first_bag = from.bag;
    items.count = min(cursor.indices, round_items);
    vec<std::uint32_t, lane_items> ends{starts[from.bag + 1 + lane]};
    if (cursor.bags >= warp_lanes) {
      CUEMBED_UNROLL
      for (int j = 1; j < lane_items; ++j) ends[j] = starts[from.bag + 1 + j * warp_lanes + lane];
    }
    items.position = consecutive_positions(from.position, items.count, lane);
    if (lookups.order != nullptr) {
      CUEMBED_UNROLL
      for (int j = 0; j < lane_items; ++j) {
        if (items.position[j] >= 0) items.position[j] = lookups.order[items.position[j]];
      }
    }
    if (cursor.indices > round_items)
      prefetch_indices(from.position + round_items + lane * lane_items);
    const auto indices = gather<Use::once>(lookups.indices, items.position);
    find_ends(lane, ends, cursor, items, mark_end);
    check_entries(lookups, report, indices, items);
    cursor.next = {from.bag + items.bags, from.position + items.count};
    cursor.bags -= items.bags;
    cursor.indices -= items.count;
    return items;
  }

 private:
  static constexpr int half_lanes = warp_lanes / 2;

  /// The starts of two bags, between which a step of the merge path lies.
  struct Bracket {
    Cut low;
    Cut high;
  };

  /// Narrows the bracket down to one bag. The lanes first look ever further to both sides of the
  /// `guess`, which is right if the bags are of one length, and then at equal distances.
  __device__ __forceinline__ Bracket search(std::uint32_t goal, std::uint32_t guess,
                                            Bracket bracket) const {
    const int member = lane_id() % half_lanes;
    const int half = lane_id() - member;
    const int rank = abs(member - half_lanes / 2);
    const int distance = rank <= 2 ? rank : 1 << (2 * rank - 3);
    // No half of the warp may pass the last bag, and a distance must not overflow.
    const int last = max(static_cast<int>(bracket.high.bag) - 1, 0);
    const int centre = min(static_cast<int>(guess), last);
    std::uint32_t bag =
        centre + (member < half_lanes / 2 ? -min(distance, centre) : min(distance, last - centre));
    while (true) {
      const Cut own{bag, starts[bag]};
      const int below =
          __popc((__ballot_sync(all_lanes, own.position + bag <= goal) >> half) & 0xffffU);
      const Cut low = from_lane(own, half + below - 1);
      const Cut high = from_lane(own, half + below);
      if (below > 0) bracket.low = low;
      if (below < half_lanes) bracket.high = high;
      const std::uint32_t between = max(bracket.high.bag - bracket.low.bag, 1U) - 1;
      if (__all_sync(all_lanes, between == 0)) return bracket;
      bag = bracket.low.bag + min((between / half_lanes + 1) * (member + 1), between);
    }
  }

  /// Asks the L2 cache for a round's indices. A prefetch past their end does no harm.
  __device__ void prefetch_indices(std::uint32_t first) const {
    const int size = lookups.indices.is_64_bit ? 8 : 4;
    prefetch_line(static_cast<const char*>(lookups.indices.data) + std::size_t{first} * size);
  }

  /// Finds which of the next bags end in the round, and where.
  template <class Weight, class MarkEnd>
  __device__ __forceinline__ static void find_ends(int lane,
                                                   const vec<std::uint32_t, lane_items>& ends,
                                                   const Cursor& cursor, LaneBags<Weight>& items,
                                                   const MarkEnd& mark_end) {
    items.bags = 0;
    items.empty_bags = 0;
    int last_end = 0;
    CUEMBED_UNROLL
    for (int j = 0; j < lane_items; ++j) {
      // Whatever a bad offset says, its bag ends with the chunk.
      const int end = min(ends[j] - cursor.next.position, cursor.indices + 0U);
      const int earlier = __shfl_up_sync(all_lanes, end, 1);
      const bool is_empty = end <= (lane == 0 ? last_end : earlier);
      const bool ends_here = (j * warp_lanes + lane < cursor.bags) & (end <= items.count);
      const int finished = __clz(__brev(~__ballot_sync(all_lanes, ends_here)));
      items.empty_bags |= (lane < finished) & is_empty ? 1U << j : 0;
      if (lane < finished && !is_empty) mark_end(end - 1, items.first_bag + j * warp_lanes + lane);
      items.bags += finished;
      if (finished < warp_lanes) return;
      last_end = from_lane(end, warp_lanes - 1);
    }
    // The next bags' ends have not been read, so their indices must wait for the next round.
    items.count = last_end;
    CUEMBED_UNROLL
    for (int j = 0; j < lane_items; ++j) {
      if (j * warp_lanes + lane >= last_end) items.position[j] = -1;
    }
  }
};

}  // namespace cuembed::detail::cuda

// Joins the partial results of segments that cross lane groups, warps and blocks. The order of
// every merge depends only on the input, so no floating-point atomic is needed and the bits never
// vary.
#pragma once

#include <cooperative_groups.h>

#include "cuembed/detail/cuda/reduce/bad_bags.cuh"
#include "cuembed/detail/cuda/reduce/chunks/updates.cuh"

namespace cuembed::detail::cuda {

template <class State>
__device__ __forceinline__ State merged(State earlier, const State& later) {
  earlier.merge(later);
  return earlier;
}

/// It selects word by word, since a branch makes the compiler copy whole states between registers.
template <class State>
__device__ __forceinline__ State zeros_if(bool clears, const State& state) {
  return map_words(state, [&](std::uint32_t word) { return clears ? 0U : word; });
}

/// A segmented scan over a warp's groups. `tail` is what follows the group's last segment end, and
/// `closed` whether it has one. Returns the unfinished segment as it stands after this group.
template <class State>
__device__ __forceinline__ State scan_groups(LaneGroups groups, State tail, bool closed) {
  // The first lane of this segment's first group, or of the warp.
  const unsigned closed_so_far = __ballot_sync(all_lanes, closed) & (lanes_below() * 2 + 1);
  const int start = closed_so_far == 0 ? 0 : (31 - __clz(closed_so_far)) & -groups.lanes();
  for (int distance = groups.lanes(); distance < warp_lanes; distance *= 2) {
    const bool reaches = lane_id() - distance >= start;
    if (!__any_sync(all_lanes, reaches)) break;
    const State earlier = from_lane(tail, lane_id() - distance);
    if (reaches) tail = merged(earlier, tail);
  }
  return tail;
}

/// Returns the complete result of `segment`, the first that ends in chunk `end`, by merging the
/// carries of the chunks that it crosses. The whole warp calls this, and every group gets the
/// result for its `piece`. `carries.segments` must be those of that piece's slice.
template <class State>
__device__ __forceinline__ State first_segment(const Carries<State>& carries, int end,
                                               std::uint32_t segment, LaneGroups groups,
                                               int piece) {
  constexpr int in_flight = 4;
  constexpr int tails_in_flight = smaller(larger<int>(128 / sizeof(State), 4), 16);
  const auto tail_of = [&](int chunk) {
    return carries.tails[std::int64_t{chunk} * carries.pieces + piece];
  };
  // These are read before `segment` is looked at, so that all are in flight together.
  const State head = carries.heads[std::int64_t{end} * carries.pieces + piece];
  const State nearest = end > 0 ? tail_of(end - 1) : State{};
  int start = -1;
  for (int top = end - 1; top >= 0 && start < 0; top -= in_flight * warp_lanes) {
    vec<std::int32_t, in_flight> chunks;
    CUEMBED_UNROLL
    for (int i = 0; i < in_flight; ++i) chunks[i] = top - i * warp_lanes - lane_id();
    // The same launch may have written these, so they must not be read as constants.
    vec<std::uint32_t, in_flight> segments;
    CUEMBED_UNROLL
    for (int i = 0; i < in_flight; ++i) segments[i] = __ldcg(carries.segments + max(chunks[i], 0));
    CUEMBED_UNROLL
    for (int i = 0; i < in_flight; ++i) {
      const unsigned closed = __ballot_sync(all_lanes, chunks[i] >= 0 && segments[i] != no_segment);
      if (start < 0 && closed != 0) start = top - i * warp_lanes + 1 - __ffs(closed);
    }
    if (segment == no_segment) return head;
  }
  start = max(start, 0);
  if (start >= end - 1) return merged(nearest, head);

  const int share = groups.share(end - 1 - start);
  const int first = start + groups.group() * share;
  const int last = min(first + share, end - 1);
  State sum{};
  for (int chunk = first; chunk < last; chunk += tails_in_flight) {
    State tails[tails_in_flight];
    CUEMBED_UNROLL
    for (int i = 0; i < tails_in_flight; ++i) tails[i] = tail_of(min(chunk + i, last - 1));
    CUEMBED_UNROLL
    for (int i = 0; i < tails_in_flight; ++i) sum.merge(zeros_if(chunk + i >= last, tails[i]));
  }
  sum = from_lane(scan_groups(groups, sum, false), lane_id() | -groups.lanes());
  return merged(merged(sum, nearest), head);
}

/// How the warps of a join share its work. `1 << warp_bits` of them finish the segment that ends
/// first in a block of the walk. They share the slice out, in groups of at most `1 << lane_bits`:
/// narrow groups leave many of them to share a long segment's carries.
struct JoinPlan {
  int lane_bits;
  int warp_bits;
};

/// Does the share of the join that falls to the job's warp number `warp`.
template <class Job>
__device__ __forceinline__ void join_blocks(const Job& job, JoinPlan plan, std::uint32_t warp) {
  const SlicedGrid& grid = job.grid;
  Carries<typename Job::State> carries = job.carries;
  const std::uint32_t index = warp >> plan.warp_bits;
  const LaneColumns<Job::columns> own(grid, index);
  const LaneGroups groups{min(plan.lane_bits, grid.lane_bits)};
  const int first_lane = (warp & ((1 << plan.warp_bits) - 1)) * groups.lanes();
  const bool joins = index < grid.all_blocks() && first_lane < own.groups.lanes();
  const std::uint32_t segment = joins ? carries.segments[index] : no_segment;
  if (Job::reads_bags && !is_segment(segment)) return;
  carries.segments += index - own.block;
  const int last_slice = grid.is_serial ? static_cast<int>(grid.slices()) - 1 : own.slice;
  for (int slice = own.slice; joins && slice <= last_slice; ++slice) {
    const int piece = (slice << grid.lane_bits) + first_lane + groups.member();
    const int read_piece = min(piece, carries.pieces - 1);
    const auto whole = first_segment(carries, own.block, segment, groups, read_piece);
    if (segment == no_segment) break;
    if (groups.group() != 0) continue;
    deliver<Job>(job.sink.sink, segment, piece * Job::columns, piece == read_piece, whole);
  }
}

/// The second launch for runs, of which nearly every block has one to join.
template <class Job>
__global__ void __launch_bounds__(join_threads, blocks_that_fit(join_threads, 4))
    join_blocks_kernel(const __grid_constant__ ChunkJobs<Job> jobs, JoinPlan plan) {
  if (!jobs.fetch_again()) return;
  const Job& job = Job::own();
  const std::uint32_t own_block = blockIdx.x - job.first_block;
  join_blocks(job, plan, own_block * (blockDim.x / warp_lanes) + warp_id());
  const std::int64_t blocks = jobs.count > 0 ? job.grid.all_blocks() : gridDim.x;
  job.items.finish({std::int64_t{own_block} * blockDim.x + threadIdx.x, blocks * blockDim.x});
}

/// The second launch for bags. Few blocks of the first have a bag to join, and often none. So a
/// lane looks at each, and only then does its warp find the job.
template <class Job>
__global__ void __launch_bounds__(join_threads, blocks_that_fit(join_threads, 4))
    join_bags_kernel(const __grid_constant__ ChunkJobs<Job> jobs, JoinPlan plan,
                     std::uint32_t blocks) {
  // The first launch has already waited for the offsets.
  if (jobs.count == 0) jobs.only.items.finish(grid_stride());
  await_earlier_kernels();
  const auto warp = static_cast<std::uint32_t>(grid_stride().first / warp_lanes);
  const auto teams = static_cast<std::uint32_t>(grid_stride().step / warp_lanes) >> plan.warp_bits;
  const std::uint32_t own = (warp >> plan.warp_bits) + lane_id() * teams;
  const std::uint32_t team_mask = (1U << plan.warp_bits) - 1;
  const std::uint32_t member = warp & team_mask;
  const std::uint32_t* const segments = jobs.only.carries.segments;
  // A bag that began in the block before has only two carries, so one warp of the team joins it.
  const bool is_short = own < blocks && segments[own - min(own, 1U)] != no_segment;
  const bool joins =
      own < blocks && is_segment(segments[own]) && (!is_short || (lane_id() & team_mask) == member);
  const unsigned short_ones = __ballot_sync(all_lanes, is_short);
  for (unsigned left = __ballot_sync(all_lanes, joins); left != 0; left &= left - 1) {
    const int lane = __ffs(left) - 1;
    const std::uint32_t block = from_lane(own, lane);
    const Job& job = jobs.count == 0 ? jobs.only : jobs.parts[jobs.part_of(block)];
    const bool is_alone = ((short_ones >> lane) & 1U) != 0;
    const JoinPlan team = is_alone ? JoinPlan{plan.lane_bits + plan.warp_bits, 0} : plan;
    join_blocks(job, team, ((block - job.first_block) << team.warp_bits) + (is_alone ? 0 : member));
  }
}

/// The rest of a lone table's forward, in the cooperative launch that has walked the chunks. It is
/// not inlined, which keeps its registers apart from the walk's.
template <class Job>
__device__ __noinline__ void finish_in_same_launch(JoinPlan plan) {
  const Job& job = Job::own();
  const auto barrier = [] { cooperative_groups::this_grid().sync(); };
  job.items.finish(grid_stride());
  barrier();
  if (warp_id() < 1 << plan.warp_bits)
    join_blocks(job, plan, (blockIdx.x << plan.warp_bits) + warp_id());
  if (job.items.lookups.may_fill_bad_bags) {
    search_and_fill(BadLoneBags{job.items.lookups, job.sink.sink.out}, barrier);
  }
}

}  // namespace cuembed::detail::cuda

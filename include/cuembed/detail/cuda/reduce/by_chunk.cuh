// The gather-reduce engine's schedule for segments of any length.
//
// Each warp walks an equal chunk of the item stream, and a second launch joins the segments that
// cross blocks. A small forward costs the host more than the GPU, so it joins its blocks in the
// first launch, behind a grid barrier and in the same order.
#pragma once

#include <algorithm>

#include "cuembed/detail/cuda/reduce/chunks/walker.cuh"

namespace cuembed::detail::cuda {

/// Whether the kernel has the code to do all of a forward.
template <class Job>
inline constexpr bool may_finish_alone =
    Job::reads_bags && is_common_reduction<typename Job::Reducer, typename Job::Source>;

/// With `finishes`, the launch is cooperative and no second one follows.
template <class Job>
__global__ void __launch_bounds__(chunk_threads,
                                  blocks_that_fit(chunk_threads, Job::shape.resident_blocks))
    by_chunk_kernel(const __grid_constant__ ChunkJobs<Job> jobs, Overlap overlap, JoinPlan join,
                    bool finishes) {
  if (!jobs.fetch(overlap)) {
    if (Job::reads_bags && jobs.count > 0 && !overlap.only_waits())
      jobs.only.carries.segments[blockIdx.x] = no_head;
    return;
  }
  const Job& job = Job::own();
  std::uint32_t index = blockIdx.x - job.first_block;
  if (!Job::reads_bags && job.grid.interleaves) {
    const auto slices = static_cast<std::uint32_t>(job.grid.slices());
    index = index % slices * job.grid.blocks + index / slices;
  }
  LaneColumns<Job::columns> columns(job.grid, index);
  while (true) {
    ChunkWalker<Job>{job, columns}.walk();
    if (!Job::may_be_serial || !job.grid.is_serial || columns.slice + 1 == job.grid.slices()) break;
    columns.move_to(columns.slice + 1, job.grid);
    __syncthreads();
  }
  if constexpr (may_finish_alone<Job>) {
    if (finishes) finish_in_same_launch<Job>(join);
  }
}

/// Launches the kernels of this schedule. `lane_bits` is the largest of any job.
/// `finish_threads` is about how many threads the item stream's `finish` can use.
template <class Job>
void launch_jobs(CudaContext& context, const ChunkJobs<Job>& jobs, std::int64_t blocks,
                 int lane_bits, bool joins_whole_slices, std::int64_t finish_threads) {
  // One bag may cross all the blocks. Narrower lane groups share its carries out further.
  const int most_threads = context.tuning.finish_warps * warp_lanes;
  const int group_lanes = Job::reads_bags ? (warp_lanes << lane_bits) / join_threads : join_lanes;
  const int join_bits = joins_whole_slices ? lane_bits : lane_bits_for(1 << lane_bits, group_lanes);
  const JoinPlan join{join_bits, lane_bits - join_bits};

  LaunchShape walk{context.overlap.blocks_for(blocks), chunk_threads,
                   ChunkWalker<Job>::Memory::bytes(lane_bits)};
  if constexpr (may_finish_alone<Job>) {
    static_assert(join_threads <= chunk_threads, "a block has the warps for its own join");
    const Lookups& bags = jobs.only.items.lookups;
    if (jobs.count == 0 && !context.overlap.is_allowed &&
        std::int64_t{bags.nnz} + bags.batch <= context.tuning.one_launch_items &&
        fits_at_once(context, by_chunk_kernel<Job>, walk)) {
      walk.start = Start::cooperative;
      context.has_filled_bad_bags = bags.may_fill_bad_bags;
    }
  }
  const bool finishes = walk.start == Start::cooperative;
  launch(context, by_chunk_kernel<Job>, walk, jobs, context.overlap, join, finishes);
  if (finishes) return;

  const std::int64_t join_lanes_in_all = blocks * (warp_lanes << join.warp_bits);
  if constexpr (Job::reads_bags) {
    const std::int64_t threads = std::max(
        std::min<std::int64_t>(join_lanes_in_all, context.tuning.bag_join_warps * warp_lanes),
        ceil_div<std::int64_t>(join_lanes_in_all, warp_lanes));
    launch(context, join_bags_kernel<Job>,
           {ceil_div<std::int64_t>(threads, join_threads), join_threads}, jobs, join,
           static_cast<std::uint32_t>(blocks));
  } else {
    // A block works on one job, so several joins can share a block only if there is a single job.
    const int threads = jobs.count == 0 ? join_threads : warp_lanes << join.warp_bits;
    const std::int64_t all_threads =
        std::max(join_lanes_in_all, std::min<std::int64_t>(finish_threads, most_threads));
    launch(context, join_blocks_kernel<Job>,
           {ceil_div<std::int64_t>(all_threads, threads), threads}, jobs, join);
  }
}

template <int N, class Reducer, class Items, class Source, class Sink>
void launch_by_chunk(CudaContext& context, SlicedGrid grid, const Items& items,
                     const Source& source, const Sink& sink, std::int64_t finish_threads) {
  using Job = ChunkJob<N, Items, Source, Reducer, Sink>;
  grid.cut_row(source.width() / N);
  const Job job{items,
                source,
                decltype(Job::sink)(sink),
                grid,
                take_carries<typename Job::State>(context, grid, grid.pieces),
                0,
                nullptr};
  launch_jobs(context, ChunkJobs<Job>{job}, grid.all_blocks(), grid.lane_bits, false,
              finish_threads);
}

}  // namespace cuembed::detail::cuda

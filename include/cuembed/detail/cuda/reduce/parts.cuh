// Many gather-reduces in the launches of one. A single block first makes a job of each part, and
// gives it a share of the blocks by its work, which only the device may know.
#pragma once

#include "cuembed/detail/cuda/reduce/gather_reduce.cuh"
#include "cuembed/detail/cuda/scratch/set_scratch.hpp"
#include "cuembed/detail/cuda/sort/phases.cuh"

namespace cuembed::detail::cuda {

CUEMBED_HD BagItems items_of(const Lookups& lookups, const Reporter& report) {
  return {lookups, report};
}

CUEMBED_HD RunItems items_of(const RunSegments& segments, const Reporter& report) {
  return {segments, report};
}

/// All of a job but its blocks and its carries.
template <class Job, class Part>
CUEMBED_HD Job make_job(const Part& part, const Reporter& report, const PartsPlan& plan,
                        void* squares, int slice_lanes) {
  const int pieces = part.source.width() / Job::columns;
  SlicedGrid grid;
  grid.lane_bits = lane_bits_for(pieces, slice_lanes);
  grid.is_serial = plan.is_serial;
  // A row that fits in a slice needs no pass before its update.
  grid.pieces = plan.is_serial && pieces <= slice_lanes ? 0 : pieces;
  Job job{items_of(part.segments, report), part.source, decltype(Job::sink)(part.sink), grid};
  if constexpr (is_update<typename Job::Sink>) {
    job.items.numbers_by_entry = plan.is_serial;
    job.squares = static_cast<decltype(job.squares)>(squares);
    if (plan.is_serial) job.sink.is_bare = 0;
  }
  return job;
}

CUEMBED_HD void give_blocks(SlicedGrid& grid, const PartsPlan& plan, double share) {
  const auto columns_of_blocks = ceil_div<std::int64_t>(grid.slices(), plan.slices_at_once());
  grid.blocks =
      larger(static_cast<int>(share * plan.blocks) / static_cast<int>(columns_of_blocks), 1);
  grid.cut_row(grid.pieces);
}

inline constexpr int plan_threads = 256;

template <class Job, class Parts>
__global__ void __launch_bounds__(plan_threads, 1)
    plan_parts_kernel(const Parts parts, const Reporter report, const PartsPlan plan,
                      const PartsScratch<typename Job::State> scratch, int slice_lanes) {
  // Reading and staging an item costs about as much as this many lanes' loads of it.
  constexpr int item_lanes = 4;
  __shared__ unsigned long long total_work;
  if (threadIdx.x == 0) total_work = 0;
  __syncthreads();
  await_earlier_kernels();

  Job* const jobs = reinterpret_cast<Job*>(scratch.jobs);
  const auto work_of = [&](const Job& job) -> unsigned long long {
    return job.items.size() * job.grid.slices() * ((1 << job.grid.lane_bits) + item_lanes);
  };
  for (int p = threadIdx.x; p < plan.shape.count; p += plan_threads) {
    const Job job = jobs[p] = make_job<Job>(parts(p), report, plan, scratch.squares, slice_lanes);
    atomicAdd(&total_work, work_of(job));
  }
  __syncthreads();
  if (threadIdx.x == 0 && !plan.is_serial) parts.done();

  vec<std::uint32_t, 3> before{};  // blocks, chunks of blocks, and their states
  for (int first = 0; first < plan.shape.count; first += plan_threads) {
    const int p = first + threadIdx.x;
    SlicedGrid grid;
    if (p < plan.shape.count && jobs[p].grid.pieces > 0) {
      grid = jobs[p].grid;
      give_blocks(grid, plan, static_cast<double>(work_of(jobs[p])) / max(total_work, 1ULL));
    }
    const Scanned blocks = scan_block(static_cast<std::uint32_t>(grid.all_blocks()));
    const Scanned chunks = scan_block(grid.blocks);
    const Scanned states = scan_block(grid.blocks * grid.pieces);
    if (p < plan.shape.count) {
      jobs[p].grid = grid;
      jobs[p].first_block = before[0] + blocks.before;
      jobs[p].carries = {scratch.carries.heads + before[2] + states.before,
                         scratch.carries.tails + before[2] + states.before,
                         scratch.carries.segments + before[1] + chunks.before, grid.pieces};
      scratch.block_ends[p] = before[0] + blocks.before + grid.all_blocks();
    }
    before = before + vec<std::uint32_t, 3>{blocks.total, chunks.total, states.total};
  }
}

template <class Job, class Parts>
void launch_parts(CudaContext& context, const Parts& parts, const PartsPlan& plan) {
  static_assert(sizeof(Job) <= sizeof(JobSpace), "a rule's members must take less room");
  constexpr int N = Job::columns;
  const PartsShape& shape = plan.shape;
  const int slice_lanes = std::min(plan.slice_bytes / (N * shape.element_bytes), warp_lanes);
  if (plan.is_serial && shape.max_width / N <= slice_lanes) return;
  const auto scratch = borrow_parts_scratch<typename Job::State>(context, plan, N);
  const int lane_bits = lane_bits_for(shape.max_width / N, slice_lanes);
  Job* const jobs = reinterpret_cast<Job*>(scratch.jobs);
  bool joins_whole_slices = false;
  if constexpr (is_update<typename Job::Sink>) {
    joins_whole_slices = parts.sums_squares();
    if (parts.is_lone_table()) {
      Job job = make_job<Job>(parts.unbegun(0), context.report, plan, scratch.squares, slice_lanes);
      give_blocks(job.grid, plan, 1);
      job.carries = scratch.carries;
      job.carries.pieces = job.grid.pieces;
      StepSource steps = parts.steps();
      steps.is_last = steps.is_last && !plan.is_serial;
      return launch_jobs(context, ChunkJobs<Job>{job, jobs, nullptr, 0, steps},
                         job.grid.all_blocks(), lane_bits, joins_whole_slices, 0);
    }
  }
  launch(context, plan_parts_kernel<Job, Parts>, {1, plan_threads}, parts, context.report, plan,
         scratch, slice_lanes);
  const std::int64_t most_slices = shape.count + shape.total_width / (N * slice_lanes);
  launch_jobs(context, ChunkJobs<Job>{{}, jobs, scratch.block_ends, shape.count},
              plan.blocks + most_slices, lane_bits, joins_whole_slices, 0);
}

template <class Job, class Parts>
void plan_and_launch(CudaContext& context, const Parts& parts, const PartsShape& shape) {
  const Tuning& tuning = context.tuning;
  if constexpr (is_update<typename Job::Sink>) {
    if (parts.sums_squares()) {
      launch_parts<Job>(context, parts, plan_update(tuning, shape, UpdatePass::squares));
    }
    const UpdatePass pass = parts.sums_squares() ? UpdatePass::whole_rows : UpdatePass::slices;
    launch_parts<Job>(context, parts, plan_update(tuning, shape, pass));
  } else {
    const bool is_forward = std::is_same_v<typename Job::Items, BagItems>;
    launch_parts<Job>(context, parts,
                      is_forward ? plan_features(tuning, shape) : plan_gradients(tuning, shape));
  }
}

template <class Parts, class Reducer>
void gather_reduce_parts(CudaContext& context, const Parts& parts, const PartsShape& shape,
                         Reducer /*reducer*/) {
  using Made = decltype(parts(0));
  using Source = decltype(Made::source);
  using Sink = decltype(Made::sink);
  using Items =
      std::conditional_t<std::is_same_v<decltype(Made::segments), Lookups>, BagItems, RunItems>;
  with_load_width<Reducer, Source>(shape.access_width, [&](auto columns) {
    plan_and_launch<ChunkJob<decltype(columns)::value, Items, Source, Reducer, Sink>>(context,
                                                                                      parts, shape);
  });
}

}  // namespace cuembed::detail::cuda

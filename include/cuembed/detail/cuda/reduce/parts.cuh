// Runs many gather-reduces in the launches of one. A single block first makes a job of each part,
// and gives it a share of the blocks by its work, which only the device may know.
#pragma once

#include <vector>

#include "cuembed/detail/cuda/copy/upload.cuh"
#include "cuembed/detail/cuda/reduce/gather_reduce.cuh"
#include "cuembed/detail/cuda/scratch/parts.hpp"
#include "cuembed/detail/cuda/sort/phases.cuh"

namespace cuembed::detail::cuda {

/// Which parts a launch takes.
struct PartsChoice {
  /// It takes those whose `access_width` is among these bits.
  unsigned access_widths;
  /// Whether no other launch of the call follows, so that it is the one to call `parts.done`.
  bool is_last;
};

/// Makes all of a job but its blocks and its carries.
template <class Job, class Part>
CUEMBED_HD Job make_job(const Part& part, const Reporter& report, const PartsPlan& plan,
                        PartsChoice choice, void* squares, int slice_lanes) {
  const bool is_chosen = (part.access_width & choice.access_widths) != 0;
  const int pieces = is_chosen ? part.source.width() / Job::columns : 0;
  SlicedGrid grid;
  grid.lane_bits = lane_bits_for(pieces, slice_lanes);
  grid.is_serial = plan.is_serial();
  // A row that fits in a slice needs no pass before its update.
  grid.pieces = plan.pass == Pass::row_squares && pieces <= slice_lanes ? 0 : pieces;
  Job job{{part.segments, report}, part.source, decltype(Job::sink)(part.sink), grid};
  if constexpr (is_update<typename Job::Sink>) {
    job.items.segments.numbers_by_entry = grid.is_serial;
    job.squares = static_cast<decltype(job.squares)>(squares);
    if (grid.is_serial) job.sink.is_fast = 0;
  }
  return job;
}

/// Spreads about `blocks` blocks over the slices of a job.
CUEMBED_HD void give_blocks(SlicedGrid& grid, const PartsPlan& plan, int blocks) {
  const auto slices = ceil_div<std::int64_t>(grid.slices(), plan.slices_at_once());
  grid.blocks = larger(blocks / static_cast<int>(slices), 1);
  grid.cut_row(grid.pieces);
}

inline constexpr int plan_threads = 256;

template <class Job, class Parts>
__global__ void __launch_bounds__(plan_threads, 1)
    plan_parts_kernel(const Parts parts, const Reporter report, const PartsPlan plan,
                      const PartsChoice choice, const PartsScratch<typename Job::State> scratch,
                      int slice_lanes) {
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
    const Job job = jobs[p] =
        make_job<Job>(parts(p), report, plan, choice, scratch.squares, slice_lanes);
    atomicAdd(&total_work, work_of(job));
  }
  __syncthreads();
  for (int p = threadIdx.x; choice.is_last && p < plan.shape.count; p += plan_threads)
    parts.done(p);

  vec<std::uint32_t, 3> before{};  // blocks, chunks of blocks, and their states
  for (int first = 0; first < plan.shape.count; first += plan_threads) {
    const int p = first + threadIdx.x;
    SlicedGrid grid;
    if (p < plan.shape.count && jobs[p].grid.pieces > 0) {
      grid = jobs[p].grid;
      const double share = static_cast<double>(work_of(jobs[p])) / max(total_work, 1ULL);
      give_blocks(grid, plan,
                  scratch.planned_blocks != nullptr ? scratch.planned_blocks[p]
                                                    : static_cast<int>(share * plan.blocks));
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
void launch_parts(CudaContext& context, const Parts& parts, const PartsShape& shape, Pass pass,
                  PartsChoice choice) {
  static_assert(sizeof(Job) <= sizeof(JobSpace), "a rule's members must take less room");
  constexpr int N = Job::columns;
  const PartsPlan plan = plan_parts(context.tuning, shape, pass);
  const int slice_lanes = std::min(plan.slice_bytes / (N * shape.element_bytes), warp_lanes);
  if (pass == Pass::row_squares && shape.max_width / N <= slice_lanes) return;
  const auto scratch = borrow_parts_scratch<typename Job::State>(context, plan, N);
  const int lane_bits = lane_bits_for(shape.max_width / N, slice_lanes);
  const bool joins_whole_slices = plan.takes_whole_rows();
  Job* const jobs = reinterpret_cast<Job*>(scratch.jobs);
  if constexpr (is_update<typename Job::Sink>) {
    if (parts.is_known_on_host()) {
      Job job = make_job<Job>(parts.before_begin(0), context.report, plan, choice, scratch.squares,
                              slice_lanes);
      give_blocks(job.grid, plan, plan.blocks);
      job.carries = scratch.carries;
      job.carries.pieces = job.grid.pieces;
      StepInputs inputs = parts.inputs(0);
      inputs.is_last_pass = choice.is_last;
      return launch_jobs(context, ChunkJobs<Job>{job, jobs, nullptr, 0, inputs},
                         job.grid.all_blocks(), lane_bits, joins_whole_slices, 0);
    }
    if (shape.sizes != nullptr) {
      std::vector<int> blocks(shape.count);
      for (int p = 0; p < shape.count; ++p) {
        blocks[p] = plan_parts(context.tuning, shape.alone(p), pass).blocks;
      }
      upload(context, blocks, scratch.planned_blocks);
    }
  }
  launch(context, plan_parts_kernel<Job, Parts>, {1, plan_threads}, parts, context.report, plan,
         choice, scratch, slice_lanes);
  const std::int64_t most_slices = shape.count + shape.total_width / (N * slice_lanes);
  launch_jobs(context, ChunkJobs<Job>{{}, jobs, scratch.block_ends, shape.count},
              plan.blocks + most_slices, lane_bits, joins_whole_slices, 0);
}

template <class Job, class Parts>
void launch_passes(CudaContext& context, const Parts& parts, const PartsShape& shape,
                   PartsChoice choice) {
  Pass pass = std::is_same_v<typename Job::Items, BagItems> ? Pass::forward : Pass::backward;
  if (std::is_same_v<typename Job::Sink, AddSquares>) pass = Pass::norms;
  if constexpr (is_update<typename Job::Sink>) {
    pass = parts.has_row_state() ? Pass::update_whole_rows : Pass::update;
    if (parts.has_row_state()) {
      launch_parts<Job>(context, parts, shape, Pass::row_squares, {choice.access_widths, false});
    }
  }
  launch_parts<Job>(context, parts, shape, pass, choice);
}

template <class Parts, class Reducer>
void gather_reduce_parts(CudaContext& context, const Parts& parts, const PartsShape& shape,
                         Reducer /*reducer*/) {
  using Made = decltype(parts(0));
  using Source = decltype(Made::source);
  using Sink = decltype(Made::sink);
  using Items =
      std::conditional_t<std::is_same_v<decltype(Made::segments), Lookups>, BagItems, RunItems>;
  const auto load_width = [&](unsigned access) {
    int columns = 0;
    with_load_width<Reducer, Source>(std::min<int>(access, shape.access_limit),
                                     [&](auto n) { columns = n; });
    return columns;
  };
  // Each turn takes the least aligned of the parts that are left, and all that load as those do.
  for (unsigned left = shape.access_widths; left != 0;) {
    const unsigned least = left & (0 - left);
    // The others get launches of their own only if the batch is large enough to repay them, or if
    // each part is to be summed as it would be alone.
    const double cost = narrow_load_cost(shape, std::is_same_v<Items, BagItems>, load_width(least),
                                         load_width(widest_access_of(shape)));
    const bool splits = shape.sizes != nullptr || cost > context.tuning.alignment.split_cost;
    unsigned chosen = splits ? least : left;
    for (unsigned access = least; access <= left; access *= 2) {
      if (load_width(access) == load_width(least)) chosen |= access;
    }
    left &= ~chosen;
    with_load_width<Reducer, Source>(load_width(least), [&](auto columns) {
      using Job = ChunkJob<decltype(columns)::value, Items, Source, Reducer, Sink>;
      launch_passes<Job>(context, parts, shape, {chosen, left == 0});
    });
  }
}

}  // namespace cuembed::detail::cuda

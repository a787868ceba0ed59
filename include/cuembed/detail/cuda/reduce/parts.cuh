// Runs many gather-reduces in the launches of one, after a small launch that makes their jobs.
#pragma once

#include <utility>
#include <vector>

#include "cuembed/detail/cuda/copy/upload.cuh"
#include "cuembed/detail/cuda/reduce/chunks/part_jobs.cuh"
#include "cuembed/detail/cuda/reduce/gather_reduce.cuh"

namespace cuembed::detail::cuda {

template <class Job, class Parts>
void launch_parts(CudaContext& context, const Parts& parts, const PartsShape& shape, Pass pass,
                  PartsChoice choice) {
  static_assert(sizeof(Job) <= sizeof(JobSpace), "a rule's members must take less room");
  constexpr int N = Job::columns;
  const PartsPlan plan = plan_parts(context.tuning, shape, pass);
  const int slice_lanes = plan.slice_lanes(N);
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
  // The blocks after the planners check the offsets.
  const int plan_threads =
      std::clamp(round_up(shape.count + warp_lanes, warp_lanes), 256, most_plan_threads);
  std::int64_t planners = ceil_div(shape.count, warp_lanes);
  if constexpr (Job::reads_bags) {
    if (parts.batch().layout == Layout::csr) {
      planners += std::min<std::int64_t>(
          parts.batch().batch / (4 * plan_threads) + 1,
          std::max<std::int64_t>(
              context.tuning.multiprocessors * most_plan_threads / plan_threads - planners, 16));
    }
  }
  launch(context, plan_parts_kernel<Job, Parts>, {planners, plan_threads}, parts, context.report,
         plan, choice, scratch, slice_lanes);
  if (context.sort_after_plan) {
    const std::size_t lasting = context.mark();
    context.rewind(scratch.end);
    std::exchange(context.sort_after_plan, nullptr)();
    context.rewind(lasting);
  }
  ChunkJobs<Job> all{{}, jobs, scratch.block_ends, shape.count};
  all.only.carries = scratch.carries;
  launch_jobs(context, all, plan.most_blocks(N), lane_bits, joins_whole_slices, 0);
  // Any further launch must wait for its own plan.
  context.overlap = {};
}

template <class Job, class Parts>
void launch_passes(CudaContext& context, const Parts& parts, const PartsShape& shape,
                   PartsChoice choice) {
  Pass pass = Job::reads_bags ? Pass::forward : Pass::backward;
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

// The launch that makes a job of each part, and gives it a share of the blocks by its work, which
// only the device may know.
#pragma once

#include "cuembed/detail/cuda/reduce/chunks/job.cuh"
#include "cuembed/detail/cuda/scratch/parts.hpp"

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
  const auto row_bytes = part.source.width() * std::int64_t{sizeof(typename Job::Element)};
  grid.interleaves = !grid.is_serial && interleaves_slices(row_bytes, false);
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
  const auto slices = ceil_div(static_cast<int>(grid.slices()), plan.slices_at_once());
  grid.blocks = larger(blocks / slices, 1);
  grid.cut_row(grid.pieces);
}

inline constexpr int most_plan_threads = 1024;

/// What some parts take of a launch. The work is split at bit 24, so that a warp can add it up in
/// 32-bit words.
struct PartsLoad {
  vec<std::uint32_t, 4> words;

  __device__ static PartsLoad of(std::uint64_t work, std::uint32_t slices, std::uint32_t pieces) {
    return {{static_cast<std::uint32_t>(work % (1 << 24)), static_cast<std::uint32_t>(work >> 24),
             slices, pieces}};
  }
  __device__ std::uint64_t work() const { return words[0] + (std::uint64_t{words[1]} << 24); }
  /// The blocks that the parts get whatever their work: one for each slice.
  __device__ std::uint32_t slices() const { return words[2]; }
  __device__ std::uint32_t pieces() const { return words[3]; }

  __device__ PartsLoad operator+(const PartsLoad& other) const {
    return of(work() + other.work(), slices() + other.slices(), pieces() + other.pieces());
  }

  /// The sum over the warp.
  __device__ PartsLoad of_warp() const {
    return PartsLoad{} + map_words(*this, [](auto word) { return sum_of_lanes(word); });
  }
};

/// Each of the first blocks adds up the work of all parts, and makes the jobs of a warp's worth of
/// them. Writing all the jobs from one block would take far longer. Any further blocks check the
/// offsets of a forward's batch.
template <class Job, class Parts>
__global__ void __launch_bounds__(most_plan_threads, 1)
    plan_parts_kernel(const Parts parts, const Reporter report, const PartsPlan plan,
                      const PartsChoice choice, const PartsScratch<typename Job::State> scratch,
                      int slice_lanes) {
  // Reading and staging an item costs about as much as this many lanes' loads of it.
  constexpr int item_lanes = 4;
  __shared__ PartsLoad of_earlier[warp_lanes];
  __shared__ PartsLoad of_all[warp_lanes];
  const auto plan_threads = static_cast<int>(blockDim.x);
  const int warps = plan_threads / warp_lanes;
  const int count = plan.shape.count;
  const int first = static_cast<int>(blockIdx.x) * warp_lanes;
  await_earlier_kernels();
  if (first >= count) {
    if constexpr (Job::reads_bags) {
      const std::int64_t planners = std::int64_t{plan_threads} * ceil_div(count, warp_lanes);
      check_bags(parts.batch(), report,
                 {grid_stride().first - planners, grid_stride().step - planners});
    }
    return;
  }

  const auto job_of = [&](int p) {
    return make_job<Job>(parts(p), report, plan, choice, scratch.squares, slice_lanes);
  };
  Job* const jobs = reinterpret_cast<Job*>(scratch.jobs);
  const bool is_planned = scratch.planned_blocks != nullptr;
  const int p = first + lane_id();
  // With few parts, the last warp writes the jobs while the first adds up their work.
  if (warp_id() == warps - 1 && p < count) {
    Job job = job_of(p);
    if (choice.is_last) {
      if constexpr (is_update<typename Job::Sink>) {
        // Other blocks may not have read the count yet.
        job.step_count = parts.count_to_raise(p);
      } else {
        parts.done(p);
      }
    }
    jobs[p] = job;
  }
  PartsLoad earlier{};
  PartsLoad all{};
  PartsLoad own{};
  SlicedGrid grid;
#pragma unroll 1
  for (int other = threadIdx.x; other < count; other += plan_threads) {
    const Job job = job_of(other);
    const auto slices = static_cast<std::uint32_t>(job.grid.slices());
    const std::uint64_t work = is_planned ? scratch.planned_blocks[other] * min(slices, 1U)
                                          : std::uint64_t{job.items.size()} * slices *
                                                ((1 << job.grid.lane_bits) + item_lanes);
    const PartsLoad load = PartsLoad::of(work, slices, job.grid.pieces);
    all = all + load;
    if (other < first) earlier = all;
    if (other == p) own = load, grid = job.grid;
  }
  earlier = earlier.of_warp();
  all = all.of_warp();
  if (lane_id() == 0) of_earlier[warp_id()] = earlier, of_all[warp_id()] = all;
  __syncthreads();
  if (warp_id() != blockIdx.x % warps) return;
  const auto of_block = [&](const PartsLoad* of_warps) {
    return (lane_id() < warps ? of_warps[lane_id()] : PartsLoad{}).of_warp();
  };
  all = of_block(of_all);
  const PartsLoad through =
      of_block(of_earlier) + map_words(own, [](auto word) { return scan_lanes(word); });
  if (p >= count) return;

  // Each part gets one block beyond its share, so those are kept back.
  const int shared = max(plan.blocks - count, plan.blocks / 2);
  const auto blocks_for = [&](std::uint64_t work) {
    // Later work gets smaller blocks, so that the multiprocessors finish closer together.
    const float share = __fdividef(work, all.work() + 1);
    // Neighbouring parts must get the same number, so the compiler must not choose what to fuse.
    const float tapered = share * __fmaf_rn(0.25F * share, share * share, 0.75F);
    return is_planned ? static_cast<std::uint32_t>(work)
                      : static_cast<std::uint32_t>(min(tapered, 1.0F) * shared);
  };
  const std::uint32_t before = blocks_for(through.work() - own.work());
  const std::uint32_t after = blocks_for(through.work());
  if (grid.pieces > 0)
    give_blocks(grid, plan, count == 1 ? plan.blocks : after - before + (is_planned ? 0 : 1));
  const std::uint32_t first_block = before + through.slices() - own.slices();
  const std::int64_t states =
      before * plan.block_columns() / Job::columns + through.pieces() - own.pieces();
  jobs[p].grid = grid;
  jobs[p].first_block = first_block;
  jobs[p].carries = {scratch.carries.heads + states, scratch.carries.tails + states,
                     scratch.carries.segments + first_block, grid.pieces};
  scratch.block_ends[p] = (count == 1 ? plan.blocks : after) + through.slices();
}

}  // namespace cuembed::detail::cuda

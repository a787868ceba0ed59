// Runs a job of several phases, with a barrier across all blocks between them, in a single launch.
// The sort is such a job.
//
// A job keeps what outlives a phase in global memory. So a device without cooperative launches can
// run each phase as a launch of its own, with the same result.
#pragma once

#include <cooperative_groups.h>

#include <algorithm>
#include <optional>

#include "cuembed/detail/cuda/runtime/context.cuh"
#include "cuembed/detail/cuda/sort/block_range.cuh"

namespace cuembed::detail::cuda {

/// How the blocks wait for each other between phases.
enum class GridSync : std::uint8_t {
  cluster,   // a cluster barrier, or that of a single block
  grid,      // the grid barrier of a cooperative launch
  launches,  // a launch for each phase
};

struct PhasePlan {
  GridSync sync;
  int blocks;
  int threads;
  /// The items per thread of a tile. It is even.
  int lane_items;
  bool has_one_tile;
  /// Under `GridSync::launches`, the phase that this launch runs.
  int phase = 0;
};

/// Steps a job through its phases on a grid. A job writes each as `if (phases.next()) {...}`. A
/// cooperative launch runs them all, with barriers between; under `GridSync::launches`, `next` is
/// true for one phase only.
template <int lane_spans, bool one_tile>
class GridPhases {
 public:
  /// The most spans that a lane holds at once.
  static constexpr int spans = lane_spans;
  /// Whether the kernel is only for a cooperative launch in which each block has one tile. That
  /// takes less code, and far fewer registers.
  static constexpr bool has_one_tile = one_tile;

  __device__ explicit GridPhases(const PhasePlan& plan) : plan_(plan) {}

  __device__ const PhasePlan& plan() const { return plan_; }

  __device__ bool runs_single_phase() const {
    return !has_one_tile && plan_.sync == GridSync::launches;
  }

  /// Begins the next phase, and returns whether this launch runs it.
  __device__ bool next() {
    if (!next_without_wait()) return false;
    await_other_blocks();
    return true;
  }

  /// As `next`, but it only arrives at the barrier. The phase sees the results of other blocks
  /// after it has called `await_other_blocks`.
  __device__ bool next_without_wait() {
    if (runs_single_phase()) return next_++ == plan_.phase;
    arrive();
    has_new_results_ = true;
    return true;
  }

  __device__ void await_other_blocks() {
    if (!has_arrived_) return;
    has_arrived_ = false;
#if CUDART_VERSION >= 12040
    cooperative_groups::this_grid().barrier_wait(static_cast<unsigned>(arrival_));
#else
    cooperative_groups::this_grid().sync();
#endif
  }

  /// Waits for all earlier phases, so that their results can decide which phases follow. Returns
  /// false in a launch that runs one of the earlier phases.
  __device__ bool await_results() {
    if (runs_single_phase()) return plan_.phase >= next_;
    arrive();
    await_other_blocks();
    return true;
  }

  /// Whether this launch runs the next phase, without beginning it. It guards preparation that
  /// needs no grid barrier before that phase.
  __device__ bool runs_next() const { return !runs_single_phase() || plan_.phase == next_; }

 private:
  __device__ void arrive() {
    has_arrived_ = has_new_results_;
    has_new_results_ = false;
    if (!has_arrived_) return __syncthreads();
#if CUDART_VERSION >= 12040
    arrival_ = cooperative_groups::this_grid().barrier_arrive();
#else
    __syncthreads();
#endif
  }

  const PhasePlan& plan_;
  int next_ = 0;
  bool has_new_results_ = false;
  bool has_arrived_ = false;
  [[maybe_unused]] unsigned arrival_ = 0;
};

/// The interface of `GridPhases`, for a cluster or a single block.
class ClusterPhases {
 public:
  static constexpr int spans = 2;

  __device__ explicit ClusterPhases(const PhasePlan& plan) : plan_(plan) {}

  __device__ const PhasePlan& plan() const { return plan_; }

  __device__ static bool next() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    if (gridDim.x > 1) {
      asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
      return true;
    }
#endif
    __syncthreads();
    return true;
  }
  __device__ static bool next_without_wait() { return next(); }
  __device__ static void await_other_blocks() {}
  __device__ static bool await_results() { return next(); }
  __device__ static bool runs_next() { return true; }

 private:
  const PhasePlan& plan_;
};

inline constexpr int phase_min_threads = 256;
inline constexpr int phase_max_threads = 512;

/// The three grid kernels. The one with a short tile leaves half of the registers to a kernel that
/// runs beside it.
using ShortTilePhases = GridPhases<1, true>;
using LongTilePhases = GridPhases<4, true>;
using AnyPhases = GridPhases<4, false>;

template <class Job, class Phases>
__global__ void __launch_bounds__(phase_max_threads,
                                  blocks_that_fit(phase_max_threads,
                                                  std::is_same_v<Phases, ShortTilePhases> ? 2 : 1))
    phased_kernel(const __grid_constant__ Job job, const __grid_constant__ PhasePlan plan) {
  job.prefetch();
  await_earlier_kernels();
  Phases phases(plan);
  job(phases);
}

/// Splits each block's range into equal tiles, with `min_items` to `most_items` items per thread.
inline PhasePlan plan_tiles(GridSync sync, int count, int blocks, int min_items, int most_items) {
  const std::uint32_t length = std::max(BlockRange::length_for(count, blocks), 1U);
  const std::uint32_t tiles = ceil_div<std::uint32_t>(length, phase_max_threads * most_items);
  const auto tile = static_cast<int>(ceil_div(length, tiles));
  const int items =
      round_up(std::clamp(std::min(min_items, most_items), ceil_div(tile, phase_max_threads),
                          ceil_div(tile, phase_min_threads)),
               2);
  const int threads = round_up(ceil_div(tile, items), warp_lanes);
  return {sync, blocks, std::max(threads, phase_min_threads), items, tiles == 1};
}

/// Returns no plan if the positions are too many for one cluster.
template <class Job>
std::optional<PhasePlan> plan_cluster(const CudaContext& context, const KernelTraits& traits,
                                      int count) {
  const PhaseTuning& tuning = context.tuning.sort;
  if (count > tuning.one_cluster && !context.memory_is_busy) return {};
  const int most = count <= tuning.one_block ? 1 : traits.cluster_blocks;
  const int blocks = std::clamp<int>(count / tuning.cluster_block_items, 1, most);
  const PhasePlan plan = plan_tiles(GridSync::cluster, count, blocks, tuning.min_items,
                                    ClusterPhases::spans * span_length);
  if (!plan.has_one_tile || Job::shared_bytes(plan) > traits.shared_bytes) return {};
  return plan;
}

template <class Job>
PhasePlan plan_grid(const CudaContext& context, const KernelTraits& traits, int count) {
  const PhaseTuning& tuning = context.tuning.sort;
  // One block for each multiprocessor is always resident at once.
  const int blocks = std::clamp<int>(count / tuning.grid_block_items, 1,
                                     std::min(traits.multiprocessors, phase_max_blocks));
  const GridSync sync =
      traits.may_cooperate && context.may_cooperate ? GridSync::grid : GridSync::launches;
  PhasePlan plan = plan_tiles(sync, count, blocks, tuning.min_items, span_length);
  if (plan.has_one_tile) return plan;
  for (int items = AnyPhases::spans * span_length; items > 0; items -= 2) {
    // Fewer threads leave registers to a kernel beside this one.
    plan = plan_tiles(sync, count, blocks, context.overlap.is_allowed ? items : 1, items);
    if (Job::shared_bytes(plan) <= traits.shared_bytes) break;
  }
  return plan;
}

/// Runs `job(phases)` on enough blocks for `count` positions. The job has at most `phase_count()`
/// phases, and needs `shared_bytes(plan)` of shared memory. Its `prefetch()` runs before earlier
/// kernels have ended.
template <class Job>
void launch_phases(CudaContext& context, const Job& job, int count) {
  const auto run = [&](auto kernel, const PhasePlan& plan, Start start) {
    launch(context, kernel, {plan.blocks, plan.threads, Job::shared_bytes(plan), start}, job, plan);
  };
  const auto traits = [&](auto kernel, bool wants_clusters) {
    return traits_of(reinterpret_cast<const void*>(kernel), context.device_number, wants_clusters);
  };
  const auto in_cluster = phased_kernel<Job, ClusterPhases>;
  if (const auto plan = plan_cluster<Job>(context, traits(in_cluster, true), count)) {
    return run(in_cluster, *plan, plan->blocks > 1 ? Start::as_cluster : Start::early);
  }
  const auto in_grid = phased_kernel<Job, AnyPhases>;
  PhasePlan plan = plan_grid<Job>(context, traits(in_grid, false), count);
  if (plan.sync == GridSync::launches) {
    for (; plan.phase < job.phase_count(); ++plan.phase) run(in_grid, plan, Start::early);
  } else if (!plan.has_one_tile) {
    run(in_grid, plan, Start::cooperative);
  } else if (plan.lane_items > span_length) {
    run(phased_kernel<Job, LongTilePhases>, plan, Start::cooperative);
  } else {
    run(phased_kernel<Job, ShortTilePhases>, plan, Start::cooperative);
  }
}

}  // namespace cuembed::detail::cuda

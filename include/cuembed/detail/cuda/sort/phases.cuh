// Work in phases that each need the whole of the one before, in one launch.
//
// No state outlives a phase but in global memory, so a device without cooperative launches runs the
// phases as launches of their own, with the same result.
#pragma once

#include <cooperative_groups.h>

#include <algorithm>
#include <optional>

#include "cuembed/detail/cuda/runtime/context.cuh"
#include "cuembed/detail/cuda/sort/stretch.cuh"

namespace cuembed::detail::cuda {

/// How blocks wait for each other.
enum class Team : std::uint8_t {
  cluster,   // or one block alone
  grid,      // in a cooperative launch
  launches,  // one for each phase
};

struct PhasePlan {
  Team team;
  int blocks;
  int threads;
  /// The positions that a lane holds at once, for jobs that work in tiles. Even.
  int lane_items;
  bool has_one_tile;
  /// The phase that a launch of `Team::launches` runs.
  int only = 0;
};

/// Steps through a grid's phases: all of them, with barriers between, or only one.
template <int lane_spans, bool one_tile>
class GridPhases {
 public:
  /// The most spans that a lane holds at once.
  static constexpr int spans = lane_spans;
  /// For one launch on stretches of one tile. That takes less code, and far fewer registers.
  static constexpr bool has_one_tile = one_tile;

  __device__ explicit GridPhases(const PhasePlan& plan) : plan_(plan) {}

  __device__ const PhasePlan& plan() const { return plan_; }

  __device__ bool runs_one() const { return !has_one_tile && plan_.team == Team::launches; }

  /// Whether this launch runs the next phase.
  __device__ bool next() {
    if (!next_early()) return false;
    await_other_blocks();
    return true;
  }

  /// As `next`, but the phase sees only its own block's results until `await_other_blocks`.
  __device__ bool next_early() {
    if (runs_one()) return next_++ == plan_.only;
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

  /// Lets the results so far decide which phases follow. False in a launch that has none of those.
  __device__ bool await_results() {
    if (runs_one()) return plan_.only >= next_;
    arrive();
    await_other_blocks();
    return true;
  }

  /// Whether this launch runs the next phase, for work that precedes it without a grid barrier.
  __device__ bool shares_next() const { return !runs_one() || plan_.only == next_; }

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

/// The same steps for a cluster, or one block.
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
  __device__ static bool next_early() { return next(); }
  __device__ static void await_other_blocks() {}
  __device__ static bool await_results() { return next(); }
  __device__ static bool shares_next() { return true; }

 private:
  const PhasePlan& plan_;
};

inline constexpr int phase_min_threads = 256;
inline constexpr int phase_max_threads = 512;

/// A short tile leaves half of the registers to a kernel beside this one.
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

/// Cuts each block's stretch into equal tiles, of which a lane holds `min_items` to `most_items`.
inline PhasePlan plan_tiles(Team team, int count, int blocks, int min_items, int most_items) {
  const std::uint32_t length = std::max(Stretch::length_for(count, blocks), 1U);
  const std::uint32_t tiles = ceil_div<std::uint32_t>(length, phase_max_threads * most_items);
  const auto tile = static_cast<int>(ceil_div(length, tiles));
  const int items =
      round_up(std::clamp(std::min(min_items, most_items), ceil_div(tile, phase_max_threads),
                          ceil_div(tile, phase_min_threads)),
               2);
  const int threads = round_up(ceil_div(tile, items), warp_lanes);
  return {team, blocks, std::max(threads, phase_min_threads), items, tiles == 1};
}

/// Empty if the positions are too many for one cluster.
template <class Job>
std::optional<PhasePlan> plan_cluster(const CudaContext& context, const KernelTraits& traits,
                                      int count) {
  const PhaseTuning& tuning = context.tuning.sort;
  if (count > tuning.one_cluster && !context.memory_is_busy) return {};
  const int most = count <= tuning.one_block ? 1 : traits.cluster_blocks;
  const int blocks = std::clamp<int>(count / tuning.cluster_block_items, 1, most);
  const PhasePlan plan = plan_tiles(Team::cluster, count, blocks, tuning.min_items,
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
  const Team team = traits.may_cooperate && context.may_cooperate ? Team::grid : Team::launches;
  PhasePlan plan = plan_tiles(team, count, blocks, tuning.min_items, span_length);
  if (plan.has_one_tile) return plan;
  for (int items = AnyPhases::spans * span_length; items > 0; items -= 2) {
    // Fewer threads leave registers to a kernel beside this one.
    plan = plan_tiles(team, count, blocks, context.overlap.is_allowed ? items : 1, items);
    if (Job::shared_bytes(plan) <= traits.shared_bytes) break;
  }
  return plan;
}

/// Runs `job(phases)` on blocks enough for `count` positions. The job has at most `phase_count()`
/// phases and takes `shared_bytes(plan)`. Its `prefetch()` runs before earlier kernels have ended.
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
  if (plan.team == Team::launches) {
    for (; plan.only < job.phase_count(); ++plan.only) run(in_grid, plan, Start::early);
  } else if (!plan.has_one_tile) {
    run(in_grid, plan, Start::together);
  } else if (plan.lane_items > span_length) {
    run(phased_kernel<Job, LongTilePhases>, plan, Start::together);
  } else {
    run(phased_kernel<Job, ShortTilePhases>, plan, Start::together);
  }
}

}  // namespace cuembed::detail::cuda

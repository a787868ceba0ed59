// Work in phases that each need the whole of the one before, in one cooperative launch.
//
// No state outlives a phase but in global memory, so a device without cooperative launches runs the
// phases as launches of their own, with the same result.
#pragma once

#include <cooperative_groups.h>

#include <algorithm>

#include "cuembed/cuda/context.cuh"
#include "cuembed/cuda/warp.cuh"

namespace cuembed::detail::cuda {

/// Steps through a kernel's phases: all of them, with barriers between, or only one.
class Phases {
 public:
  static constexpr int all = -1;

  __device__ explicit Phases(int only) : only_(only) {}

  /// Whether this launch runs the next phase.
  __device__ bool next() {
    if (!next_early()) return false;
    await_other_blocks();
    return true;
  }

  /// As `next`, but the phase sees only its own block's results until `await_other_blocks`.
  __device__ bool next_early() {
    if (only_ != all) return next_++ == only_;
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
    if (only_ != all) return only_ >= next_;
    arrive();
    await_other_blocks();
    return true;
  }

  /// Whether this launch runs the next phase, for work that precedes it without a grid barrier.
  __device__ bool shares_next() const { return only_ == all || only_ == next_; }

 private:
  __device__ void arrive() {
    has_arrived_ = has_new_results_ && gridDim.x > 1;
    has_new_results_ = false;
    if (!has_arrived_) return __syncthreads();
#if CUDART_VERSION >= 12040
    arrival_ = cooperative_groups::this_grid().barrier_arrive();
#else
    __syncthreads();
#endif
  }

  int only_;
  int next_ = 0;
  bool has_new_results_ = false;
  bool has_arrived_ = false;
  [[maybe_unused]] unsigned arrival_ = 0;
};

inline constexpr int span_length = 8;
inline constexpr int warp_span = span_length * warp_lanes;

template <class T>
using SpanOf = vec<T, span_length>;

/// A lane's positions in a tile: every 32nd of its warp's 256, as far as the data goes.
struct LaneSpan {
  std::uint32_t first;
  int left;

  __device__ bool has(int j) const { return j * warp_lanes < left; }
  __device__ bool warp_has_any() const { return left + lane_id() > 0; }

  /// -1 past the end.
  __device__ SpanOf<std::int32_t> positions() const {
    SpanOf<std::int32_t> at;
    CUEMBED_UNROLL
    for (int j = 0; j < span_length; ++j) at[j] = has(j) ? first + j * warp_lanes : ~0U;
    return at;
  }

  template <class T>
  __device__ __forceinline__ SpanOf<T> load(const T* array, T past_end = {}) const {
    const T* const own = array + first;
    SpanOf<T> values;
    CUEMBED_UNROLL
    for (int j = 0; j < span_length; ++j) values[j] = has(j) ? own[j * warp_lanes] : past_end;
    return values;
  }

  __device__ __forceinline__ SpanOf<std::int64_t> load(InIntegers array) const {
    if (array.is_64_bit) return load(static_cast<const std::int64_t*>(array.data));
    return cast<std::int64_t>(load(static_cast<const std::int32_t*>(array.data)));
  }

  template <class T>
  __device__ __forceinline__ void store(T* array, const SpanOf<T>& values) const {
    T* const own = array + first;
    CUEMBED_UNROLL
    for (int j = 0; j < span_length; ++j) {
      if (has(j)) own[j * warp_lanes] = values[j];
    }
  }

  __device__ __forceinline__ void store(OutIntegers array,
                                        const SpanOf<std::int64_t>& values) const {
    if (array.is_64_bit) return store(static_cast<std::int64_t*>(array.data), values);
    store(static_cast<std::int32_t*>(array.data), cast<std::int32_t>(values));
  }
};

/// The positions that this block works on, a tile at a time. It starts at a multiple of 32.
struct Stretch {
  std::uint32_t begin;
  std::uint32_t end;

  __device__ explicit Stretch(std::uint32_t count) {
    const std::uint32_t length = round_up<std::uint32_t>(ceil_div(count, gridDim.x), warp_span);
    begin = length * blockIdx.x;
    end = max(min(begin + length, count), begin);
  }

  __device__ static std::uint32_t tile_length() { return blockDim.x * span_length; }

  __device__ LaneSpan span(std::uint32_t tile_start) const {
    const std::uint32_t first = tile_start + warp_id() * warp_span + lane_id();
    return {first, static_cast<int>(end - first)};
  }

  /// Calls `f(span)` in the warps that have positions.
  template <class F>
  __device__ __forceinline__ void for_each_span(const F& f) const {
    for (std::uint32_t start = begin; span(start).warp_has_any(); start += tile_length()) {
      f(span(start));
    }
  }
};

struct Scanned {
  std::uint32_t before;
  std::uint32_t total;
};

/// A prefix sum over the block's threads. It is a barrier too.
__device__ inline Scanned scan_block(std::uint32_t value) {
  __shared__ std::uint32_t warp_sums[warp_lanes];
  const std::uint32_t through = scan_lanes(value);
  __syncthreads();
  if (lane_id() == warp_lanes - 1) warp_sums[warp_id()] = through;
  __syncthreads();
  const std::uint32_t of_warp = lane_id() * warp_lanes < blockDim.x ? warp_sums[lane_id()] : 0;
  return {sum_of_lanes(lane_id() < warp_id() ? of_warp : 0) + through - value,
          sum_of_lanes(of_warp)};
}

inline constexpr int phase_min_threads = 256;
inline constexpr int phase_max_threads = 1024;
/// What any kernel may take without asking, less room for its static arrays.
inline constexpr std::size_t default_shared_bytes = 47 << 10;

template <class Job>
__global__ void __launch_bounds__(phase_max_threads, 1)
    phased_kernel(const __grid_constant__ Job job, int only) {
  await_earlier_kernels();
  Phases phases(only);
  job(phases);
}

/// Runs `job(phases)` on blocks enough for `count` positions. The job has at most `phase_count()`
/// phases, and takes `shared_bytes(threads)`.
template <class Job>
void launch_phases(CudaContext& context, const Job& job, std::int64_t count,
                   const PhaseTuning& tuning) {
  const auto kernel = phased_kernel<Job>;
  const KernelTraits traits = traits_of(reinterpret_cast<const void*>(kernel));
  // One block for each multiprocessor is always resident at once.
  const std::int64_t wanted = count <= tuning.one_block ? 1 : count / tuning.min_stretch;
  const std::int64_t blocks =
      std::clamp<std::int64_t>(wanted, 1, std::min(traits.multiprocessors, tuning.blocks));
  // Tiles of equal size, so that no warp idles.
  const std::int64_t warps = std::max<std::int64_t>(ceil_div(count, blocks * warp_span), 1);
  const std::int64_t tiles = ceil_div<std::int64_t>(warps, tuning.threads / warp_lanes);
  const int threads =
      std::max(static_cast<int>(ceil_div(warps, tiles)) * warp_lanes, phase_min_threads);

  if (Job::shared_bytes(threads) > default_shared_bytes) {
    // Always the most, so that another thread's call cannot lower it before this launch.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(Job::shared_bytes(phase_max_threads))),
          "to reserve shared memory (cuembed needs an Ampere or newer GPU)");
  }
  const bool cooperates = blocks > 1 && traits.may_cooperate && context.tuning.cooperative;
  const LaunchShape shape{blocks, threads, Job::shared_bytes(threads),
                          cooperates ? Start::together : Start::in_order};
  if (cooperates || blocks == 1) return launch(context, kernel, shape, job, Phases::all);
  for (int phase = 0; phase < job.phase_count(); ++phase) {
    launch(context, kernel, shape, job, phase);
  }
}

}  // namespace cuembed::detail::cuda

// What a block of the by-chunk schedule works on. One launch may have many jobs, such as a set's
// features, so a block reads its job from shared memory and not from the kernel's arguments.
#pragma once

#include "cuembed/detail/cuda/reduce/chunks/bag_items.cuh"
#include "cuembed/detail/cuda/reduce/chunks/run_items.cuh"
#include "cuembed/detail/cuda/scratch/engines.hpp"

namespace cuembed::detail::cuda {

/// The kernels of the other reductions leave out some fast paths, to save compile time.
template <class Reducer, class Source>
inline constexpr bool is_common_reduction = is_quantized<Source>;
template <class T>
inline constexpr bool is_common_reduction<Sum<Wide<T>>, MatrixRows<T>> = true;
template <class T>
inline constexpr bool is_common_reduction<SumAndTotal<Wide<T>>, MatrixRows<T>> = true;
template <class T>
inline constexpr bool is_common_reduction<Sum<Wide<T>>, GradientRows<T>> = true;

template <int N, class ItemStream, class RowSource, class RowReducer, class RowSink>
struct alignas(16) ChunkJob {
  using Items = ItemStream;
  using Source = RowSource;
  using Reducer = RowReducer;
  using Sink = RowSink;
  using Element = typename Source::Element;
  using State = typename Reducer::template State<N>;
  static constexpr int columns = N;
  /// Whether its grid may be serial, which only sinks that need whole rows ask for.
  static constexpr bool may_be_serial = is_update<Sink> || std::is_same_v<Sink, AddSquares>;
  static constexpr bool reads_bags = std::is_same_v<Items, BagItems>;
  static constexpr KernelShape shape =
      pick_chunk_shape(sizeof(State), reads_bags        ? ChunkUse::bags
                                      : is_update<Sink> ? ChunkUse::updates
                                                        : ChunkUse::runs);

  Items items;
  Source source;
  FastPathSink<Element, Sink> sink;
  SlicedGrid grid;
  Carries<State> carries = {};
  std::uint32_t first_block = 0;
  /// The pass that only sums squares keeps one number for each entry here.
  Wide<Element>* squares = nullptr;
  /// In an update of several parts, the step count that the second launch raises for this one.
  std::int64_t* step_count = nullptr;

  /// Returns this block's job, once `ChunkJobs::fetch` has copied it to shared memory.
  __device__ static ChunkJob& own() {
    __shared__ uint4 words[sizeof(ChunkJob) / 16];
    return *reinterpret_cast<ChunkJob*>(words);
  }
};

template <class Job>
struct ChunkJobs {
  static constexpr bool updates = is_update<typename Job::Sink>;

  Job only;
  /// A launch has either the `only` job, or `count` jobs in device memory. `block_ends` then has
  /// the block after each job's last, and `only` has the `carries.segments` of all the blocks.
  Job* parts = nullptr;
  const std::uint32_t* block_ends = nullptr;
  int count = 0;
  /// If the `only` job is an update, the first launch reads these and stores the job in `parts`.
  /// The second launch takes it from there, and so can count the step without a race.
  StepInputs inputs = {};

  /// The whole block calls this at the start of the first launch, in place of `Overlap::begin`.
  /// Returns whether the block has work.
  __device__ __forceinline__ bool fetch(Overlap overlap) const {
    if (count == 0) copy(&only, &Job::own());
    if (!overlap.begin()) return false;
    if (count > 0) return fetch_part();
    if constexpr (updates) {
      if (threadIdx.x == 0) {
        const bool is_faulty = inputs.is_faulty();
        Job::own().sink.sink.begin(inputs);
        if (is_faulty) Job::own().items.segments.table.entries = 0;
      }
      __syncthreads();
      if (blockIdx.x == 0) copy(&Job::own(), parts);
    }
    return true;
  }

  /// Fetches the job in the second launch, and waits for the first launch to finish.
  __device__ __forceinline__ bool fetch_again() const {
    if (count > 0 || !updates) {
      // The first launch has already waited for the parts.
      const bool has_job = count > 0 ? fetch_part() : (copy(&only, &Job::own()), true);
      await_earlier_kernels();
      if (updates && blockIdx.x < count && threadIdx.x == 0) {
        if (std::int64_t* const step_count = parts[blockIdx.x].step_count) ++*step_count;
      }
      return has_job;
    }
    await_earlier_kernels();
    copy(parts, &Job::own());
    if (blockIdx.x == gridDim.x - 1 && threadIdx.x == 0) inputs.count_step();
    return true;
  }

  /// The whole warp calls this. It gives `count` for a block after the last job's.
  __device__ __forceinline__ std::uint32_t part_of(std::uint32_t block) const {
    return first_where(count, [&](auto i) { return block_ends[i] > block; });
  }

 private:
  __device__ __forceinline__ bool fetch_part() const {
    const std::uint32_t part = part_of(blockIdx.x);
    if (part == count) return false;
    copy(parts + part, &Job::own());
    return blockIdx.x - Job::own().first_block < Job::own().grid.all_blocks();
  }

  __device__ __forceinline__ static void copy(const Job* from, Job* to) {
    for (unsigned i = threadIdx.x; i < sizeof(Job) / 16; i += blockDim.x) {
      reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(from)[i];
    }
    __syncthreads();
  }
};

}  // namespace cuembed::detail::cuda

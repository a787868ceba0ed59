// What a block of the by-chunk schedule works on. One launch may have many jobs, such as a set's
// features, so a block reads its job from shared memory and not from the kernel's arguments.
#pragma once

#include "cuembed/detail/cuda/reduce/item_streams.cuh"
#include "cuembed/detail/cuda/scratch/engines.hpp"

namespace cuembed::detail::cuda {

template <int N, class ItemStream, class RowSource, class RowReducer, class RowSink>
struct alignas(16) ChunkJob {
  using Items = ItemStream;
  using Source = RowSource;
  using Reducer = RowReducer;
  using Sink = RowSink;
  using Element = typename Source::Element;
  using State = typename Reducer::template State<N>;
  static constexpr int columns = N;
  static constexpr KernelShape shape =
      pick_chunk_shape(piece_bytes<Source, N>, sizeof(State), is_update<Sink>);

  Items items;
  Source source;
  FastPathSink<Element, Sink> sink;
  SlicedGrid grid;
  Carries<State> carries = {};
  std::uint32_t first_block = 0;
  /// For a pass that only sums squares: one number for each entry.
  Wide<Element>* squares = nullptr;

  /// This block's, once `ChunkJobs::fetch` has run.
  __device__ static ChunkJob& own() {
    __shared__ uint4 words[sizeof(ChunkJob) / 16];
    return *reinterpret_cast<ChunkJob*>(words);
  }
};

template <class Job>
struct ChunkJobs {
  static constexpr bool updates = is_update<typename Job::Sink>;

  Job only;
  /// Or, in device memory, `count` jobs and the block after each one's last.
  Job* parts = nullptr;
  const std::uint32_t* block_ends = nullptr;
  int count = 0;
  /// For an update that is the `only` job. The first launch begins it and leaves it in `parts`, so
  /// that the second can count the step.
  StepInputs inputs = {};

  /// For the first launch, with the whole block, in place of `Overlap::begin`. Returns whether the
  /// block has work.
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

  /// The same for the second launch, which it makes wait for the first.
  __device__ __forceinline__ bool fetch_again() const {
    if (count > 0 || !updates) {
      // The first launch has already waited for the parts.
      const bool has_job = count > 0 ? fetch_part() : (copy(&only, &Job::own()), true);
      await_earlier_kernels();
      return has_job;
    }
    await_earlier_kernels();
    copy(parts, &Job::own());
    if (blockIdx.x == gridDim.x - 1 && threadIdx.x == 0) inputs.count_step();
    return true;
  }

 private:
  __device__ __forceinline__ bool fetch_part() const {
    const auto part = first_where(count, [&](auto i) { return block_ends[i] > blockIdx.x; });
    if (part < count) copy(parts + part, &Job::own());
    return part < count;
  }

  __device__ __forceinline__ static void copy(const Job* from, Job* to) {
    for (unsigned i = threadIdx.x; i < sizeof(Job) / 16; i += blockDim.x) {
      reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(from)[i];
    }
    __syncthreads();
  }
};

}  // namespace cuembed::detail::cuda

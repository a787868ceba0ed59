// What a block of the by-chunk schedule works on. One launch may have many jobs, such as a set's
// features, so a block reads its job from shared memory and not from the kernel's arguments.
#pragma once

#include "cuembed/cuda/item_streams.cuh"
#include "cuembed/cuda/scratch.hpp"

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
      pick_chunk_shape(N * sizeof(Element), sizeof(State), is_update<Sink>);

  Items items;
  Source source;
  ShortCutSink<Element, Sink> sink;
  SlicedGrid grid;
  Carries<State> carries;
  std::uint32_t first_block;
  /// For a pass that only sums squares: one number for each entry.
  Wide<Element>* squares;

  /// This block's, once `ChunkJobs::fetch` has run.
  __device__ static ChunkJob& own() {
    __shared__ uint4 words[sizeof(ChunkJob) / 16];
    return *reinterpret_cast<ChunkJob*>(words);
  }
};

template <class Job>
struct ChunkJobs {
  Job only;
  /// Or, in device memory, `count` jobs and the block after each one's last.
  const Job* parts = nullptr;
  const std::uint32_t* block_ends = nullptr;
  int count = 0;

  /// With the whole block. Returns false in one that is past all the parts.
  __device__ __forceinline__ bool fetch() const {
    const Job* found = &only;
    if (parts != nullptr) {
      const auto part = first_where(count, [&](auto i) { return block_ends[i] > blockIdx.x; });
      if (part == count) return false;
      found = parts + part;
    }
    for (unsigned i = threadIdx.x; i < sizeof(Job) / 16; i += blockDim.x) {
      reinterpret_cast<uint4*>(&Job::own())[i] = reinterpret_cast<const uint4*>(found)[i];
    }
    __syncthreads();
    return true;
  }
};

}  // namespace cuembed::detail::cuda

// What a block of the by-chunk schedule works on. One launch may have many jobs, such as a set's
// features, so a block reads its job from shared memory and not from the kernel's arguments.
#pragma once

#include "cuembed/core/update_rows.hpp"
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

/// An update is long, so a kernel has its code once. All the lanes of a group call it together.
template <class Job>
__device__ __noinline__ void update_row(std::uint32_t row, int column, bool active,
                                        typename Job::State sums) {
  const SlicedGrid& grid = Job::own().grid;
  const auto& sink = Job::own().sink.sink;
  Wide<typename Job::Element> row_state = 0;
  if (sink.sums_squares()) {
    const LaneGroups groups{grid.lane_bits};
    if (grid.is_serial || grid.pieces <= groups.lanes()) {
      const auto squares = groups.sum(active ? squares_of(sums.sum) : 0);
      if (groups.member() == 0) row_state = sink.add_squares(row, squares);
      if (grid.is_serial) return;
      row_state = __shfl_sync(groups.own_lanes(), row_state, 0, groups.lanes());
    } else {
      row_state = sink.row_state(row);
    }
  }
  if (active) sink.template write<PortableMath>(row, column, sums, row_state);
}

/// Hands a finished segment to `sink`, which is the job's or its short cut.
template <class Job, class Sink>
__device__ __forceinline__ void deliver(const Sink& sink, std::uint32_t segment, int column,
                                        bool active, const typename Job::State& whole) {
  if constexpr (is_update<Sink>) {
    update_row<Job>(segment, column, active, whole);
  } else if (active) {
    sink.template write<PortableMath>(segment, column, whole);
  }
}

/// Asks the L2 cache for what an update of these rows will read.
template <class Job>
__device__ __forceinline__ void prefetch_rows(const vec<std::uint32_t, quad_items>& rows,
                                              int column) {
  if ((rows[0] & rows[1] & rows[2] & rows[3]) == no_segment) return;
  const auto& sink = Job::own().sink.sink;
  const bool only_sums = Job::own().grid.is_serial;
  sink.for_each_array(column, only_sums, [&](const void* first, std::int64_t pitch) {
    CUEMBED_UNROLL
    for (int i = 0; i < quad_items; ++i) {
      if (rows[i] == no_segment) continue;
      asm volatile(
          "prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(first) + rows[i] * pitch));
    }
  });
}

}  // namespace cuembed::detail::cuda

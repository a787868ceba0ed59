// After the transpose's sort, each block must know how many runs the blocks before it hold, and the
// last block whether any met a bad entry. This exchanges those `BlockSummary`s without another
// barrier across the grid.
#pragma once

#include "cuembed/detail/cuda/scratch/engines.hpp"
#include "cuembed/detail/cuda/sort/phases.cuh"
#include "cuembed/detail/cuda/sort/transaction_barrier.cuh"

namespace cuembed::detail::cuda {

/// This block's summary, in shared memory.
__device__ inline BlockSummary& own_summary() {
  __shared__ BlockSummary summary;
  return summary;
}

/// The constructor zeroes `own_summary()`, which the block may fill in after its next barrier.
/// `publish` ends the phase, and returns whether this launch runs the next one. In that phase,
/// `collect` gives thread i the summary of block i, or zeros; it makes no other write of another
/// block visible.
///
/// A grid's blocks poll global memory. A grid barrier must lie between the constructor and
/// `publish`, as it does in a sort, or a block could read a stale summary.
template <class Phases>
class SummaryExchange {
 public:
  __device__ SummaryExchange(Phases& phases, BlockSummary* summaries)
      : phases_(phases), summaries_(summaries) {
    if (threadIdx.x != 0) return;
    own_summary() = phases.runs_next() ? BlockSummary{} : summaries[blockIdx.x];
    if (!phases.runs_single_phase()) slot(blockIdx.x) = unpublished;
  }

  __device__ bool publish() {
    __syncthreads();
    if (threadIdx.x == 0) slot(blockIdx.x) = bit_cast<std::uint64_t>(own_summary());
    return !phases_.runs_single_phase() || phases_.next();
  }

  __device__ BlockSummary collect() {
    std::uint64_t summary = threadIdx.x < gridDim.x ? unpublished : 0;
    while (summary == unpublished) summary = slot(threadIdx.x);
    return bit_cast<BlockSummary>(summary);
  }

 private:
  static constexpr std::uint64_t unpublished = ~std::uint64_t{0};

  __device__ volatile std::uint64_t& slot(unsigned block) const {
    return *reinterpret_cast<volatile std::uint64_t*>(summaries_ + block);
  }

  Phases& phases_;
  BlockSummary* summaries_;
};

/// A cluster's blocks store their summaries in each other's shared memory.
template <>
class SummaryExchange<ClusterPhases> {
 public:
  __device__ SummaryExchange(ClusterPhases& /*phases*/, BlockSummary* /*summaries*/) {
    if (threadIdx.x != 0) return;
    own_summary() = {};
    if (gridDim.x > 1) received().barrier.init();
  }

  __device__ static bool publish() {
    __syncthreads();
    if (gridDim.x > 1 && threadIdx.x < gridDim.x) {
      received().barrier.store_async(threadIdx.x, &received().summaries[blockIdx.x],
                                     bit_cast<uint2>(own_summary()));
    }
    return true;
  }

  __device__ static BlockSummary collect() {
    if (gridDim.x == 1) return threadIdx.x == 0 ? own_summary() : BlockSummary{};
    received().barrier.wait(0, gridDim.x * sizeof(uint2));
    return bit_cast<BlockSummary>(threadIdx.x < gridDim.x ? received().summaries[threadIdx.x]
                                                          : uint2{});
  }

 private:
  struct Received {
    uint2 summaries[sort_group_blocks];
    TransactionBarrier barrier;
  };

  __device__ static Received& received() {
    __shared__ Received memory;
    return memory;
  }
};

}  // namespace cuembed::detail::cuda

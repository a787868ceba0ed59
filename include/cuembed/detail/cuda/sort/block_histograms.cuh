// How each block tells the others what it found in its stretch.
#pragma once

#include "cuembed/detail/cuda/scratch/scratch.hpp"
#include "cuembed/detail/cuda/sort/mailbox.cuh"
#include "cuembed/detail/cuda/sort/phases.cuh"

namespace cuembed::detail::cuda {

/// This block's, in shared memory.
__device__ inline BlockSummary& own_tally() {
  __shared__ BlockSummary tally;
  return tally;
}

/// `own_tally` starts as zeros, after the block's next barrier. `post` ends a phase, and returns
/// whether this launch runs the next. There `collect` gives each thread the tally of the block of
/// its number, or zeros, and nothing else of other blocks is seen. The blocks must have met between
/// the construction and `post`, as they do in a sort.
template <class Phases>
class TallyBoard {
 public:
  __device__ TallyBoard(Phases& phases, BlockSummary* tallies)
      : phases_(phases), tallies_(tallies) {
    if (threadIdx.x != 0) return;
    own_tally() = phases.shares_next() ? BlockSummary{} : tallies[blockIdx.x];
    if (!phases.runs_one()) slot(blockIdx.x) = not_posted;
  }

  __device__ bool post() {
    __syncthreads();
    if (threadIdx.x == 0) slot(blockIdx.x) = bit_cast<std::uint64_t>(own_tally());
    return !phases_.runs_one() || phases_.next();
  }

  __device__ BlockSummary collect() {
    std::uint64_t tally = threadIdx.x < gridDim.x ? not_posted : 0;
    while (tally == not_posted) tally = slot(threadIdx.x);
    return bit_cast<BlockSummary>(tally);
  }

 private:
  static constexpr std::uint64_t not_posted = ~std::uint64_t{0};

  __device__ volatile std::uint64_t& slot(unsigned block) const {
    return *reinterpret_cast<volatile std::uint64_t*>(tallies_ + block);
  }

  Phases& phases_;
  BlockSummary* tallies_;
};

template <>
class TallyBoard<ClusterPhases> {
 public:
  __device__ TallyBoard(ClusterPhases& /*phases*/, BlockSummary* /*tallies*/) {
    if (threadIdx.x != 0) return;
    own_tally() = {};
    if (gridDim.x > 1) inbox().box.open();
  }

  __device__ static bool post() {
    __syncthreads();
    if (gridDim.x > 1 && threadIdx.x < gridDim.x) {
      inbox().box.send(threadIdx.x, &inbox().tallies[blockIdx.x], bit_cast<uint2>(own_tally()));
    }
    return true;
  }

  __device__ static BlockSummary collect() {
    if (gridDim.x == 1) return threadIdx.x == 0 ? own_tally() : BlockSummary{};
    inbox().box.receive(0, gridDim.x * sizeof(uint2));
    return bit_cast<BlockSummary>(threadIdx.x < gridDim.x ? inbox().tallies[threadIdx.x] : uint2{});
  }

 private:
  struct Inbox {
    uint2 tallies[sort_group_blocks];
    Mailbox box;
  };

  __device__ static Inbox& inbox() {
    __shared__ Inbox memory;
    return memory;
  }
};

}  // namespace cuembed::detail::cuda

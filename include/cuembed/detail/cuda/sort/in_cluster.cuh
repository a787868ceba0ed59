// The sort's passes for pairs that fit in the shared memory of one block, or of one thread block
// cluster. A small sort is bound by latency, and a cluster's blocks reach each other's shared
// memory far sooner than global memory.
#pragma once

#include "cuembed/detail/cuda/sort/tile.cuh"
#include "cuembed/detail/cuda/sort/transaction_barrier.cuh"

namespace cuembed::detail::cuda {

/// Where a block receives histograms and pairs from the rest of its cluster. In shared memory it
/// lies after the tile, and is followed by the received pairs: those of the block's range, and the
/// first of the next block's, which tells whether the last run ends.
class alignas(16) ClusterExchange {
 public:
  static std::size_t bytes(const PhasePlan& plan) {
    return sizeof(ClusterExchange) + (plan.threads * plan.lane_items + 1) * sizeof(uint2);
  }

  __device__ static ClusterExchange& get(const PhasePlan& plan) {
    return *reinterpret_cast<ClusterExchange*>(SortMemory::get().tile() +
                                               blockDim.x * plan.lane_items);
  }
  __device__ uint2* pairs() { return reinterpret_cast<uint2*>(this + 1); }

  __device__ void init() {
    if (threadIdx.x < barrier_count) barriers_[threadIdx.x].init();
    TransactionBarrier::arrive_cluster();
  }

  /// Call it after a block barrier that follows the last `exchange_pairs`.
  __device__ void invalidate() {
    if (threadIdx.x < barrier_count) barriers_[threadIdx.x].invalidate();
  }

  /// Sends this block's cumulative histogram, `SortMemory::ends`, to every block.
  __device__ __forceinline__ void send_histogram(int pass) {
    constexpr unsigned words = sizeof(SortMemory::ends) / sizeof(uint2);
    const auto* const own = reinterpret_cast<const uint2*>(SortMemory::get().ends);
    const auto* const row = reinterpret_cast<const uint2*>(ends_[pass % 2][blockIdx.x]);
    if (pass == 0) TransactionBarrier::await_cluster();
    for (unsigned i = threadIdx.x; i < gridDim.x * words; i += blockDim.x) {
      barriers_[pass % 2].store_async(i / words, row + i % words, own[i % words]);
    }
  }

  /// Sends each pair of the sorted tile to the block whose range it falls in, and waits for the
  /// `expected` pairs of this block.
  __device__ __forceinline__ void exchange_pairs(int pass, Digit digit, const BlockRange& range,
                                                 int expected) {
    SortMemory& memory = SortMemory::get();
    barriers_[pass % 2].wait(pass / 2, gridDim.x * sizeof(memory.ends));
    if (threadIdx.x < sort_digits) {
      memory.shifts[threadIdx.x] =
          keys_before(&ends_[pass % 2][0][0], gridDim.x, opaque(blockIdx.x), opaque(threadIdx.x)) -
          memory.start_of(threadIdx.x);
    }
    __syncthreads();
    // Division by this reciprocal is exact, since the pair count times a range's length is below
    // 2^32.
    const std::uint32_t reciprocal = UINT32_MAX / range.length + 1;
    store_tile<1>(range.end - range.begin, digit, [&](std::uint32_t destination, uint2 pair) {
      const std::uint32_t block = __umulhi(destination, reciprocal);
      const std::uint32_t index = destination - block * range.length;
      barriers_[2].store_async(block, pairs() + index, pair);
      if (index == 0 && block > 0)
        barriers_[2].store_async(block - 1, pairs() + range.length, pair);
    });
    barriers_[2].wait(pass, expected * sizeof(uint2));
  }

 private:
  static constexpr int barrier_count = 3;

  // A block may be a pass ahead of another, so the histograms are double-buffered, with a barrier
  // for each buffer. The third barrier counts the pairs.
  std::uint16_t ends_[2][sort_group_blocks][sort_digits];
  TransactionBarrier barriers_[barrier_count];
};

template <class Source>
__device__ __forceinline__ SortedKeys run_passes(ClusterPhases& phases, const BlockRange& range,
                                                 Passes passes, const SortScratch& /*scratch*/,
                                                 Pairs out, const Source& first) {
  const PhasePlan& plan = phases.plan();
  const bool is_alone = gridDim.x == 1;
  ClusterExchange& exchange = ClusterExchange::get(plan);
  if (!is_alone) exchange.init();
  __syncthreads();
  const uint2* const sorted = is_alone ? SortMemory::get().tile() : exchange.pairs();
  const Tile tile{range.begin, static_cast<int>(range.end - range.begin), plan.lane_items};
  const int received = tile.size + (range.end < range.count ? 1 : 0);
  const SortedKeys keys{&sorted->x, 2, true};
  const SortedKeys values{&sorted->y, 2, true};
  const auto later = pair_source([&](LaneSpan span) { return keys.load(range.begin, span, ~0U); },
                                 [&](LaneSpan span) { return values.load(range.begin, span, 0); });

  for (int pass = 0; pass < passes.count; ++pass) {
    const Digit digit = passes.digit(pass);
    const auto source = pass_source(pass, first, later);
    TileSort<ClusterPhases::spans> order(tile, digit, source);
    order.rank();
    order.scan(source);
    if (!is_alone) exchange.send_histogram(pass);
    order.scatter();
    is_alone ? __syncthreads() : exchange.exchange_pairs(pass, digit, range, received);
  }

  for (int i = threadIdx.x; i < tile.size; i += blockDim.x) {
    out.keys[range.begin + i] = sorted[i].x;
    out.values[range.begin + i] = sorted[i].y;
  }
  __syncthreads();
  if (!is_alone) exchange.invalidate();
  return keys;
}

}  // namespace cuembed::detail::cuda

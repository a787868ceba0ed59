// The sort's passes for pairs that fit in the shared memory of one block, or of one cluster. A
// small sort is bound by round trips, and these are a fraction of those through global memory.
#pragma once

#include "cuembed/detail/cuda/sort/mailbox.cuh"
#include "cuembed/detail/cuda/sort/tile.cuh"

namespace cuembed::detail::cuda {

/// What a block gets from the cluster. It follows the tile in shared memory, and the pairs follow
/// it: the block's stretch, and the one after that.
class alignas(16) SortInbox {
 public:
  static std::size_t bytes(const PhasePlan& plan) {
    return sizeof(SortInbox) + (plan.threads * plan.lane_items + 1) * sizeof(uint2);
  }

  __device__ static SortInbox& get(const PhasePlan& plan) {
    return *reinterpret_cast<SortInbox*>(SortMemory::get().tile() + blockDim.x * plan.lane_items);
  }
  __device__ uint2* pairs() { return reinterpret_cast<uint2*>(this + 1); }

  __device__ void open() {
    if (threadIdx.x < mailboxes) boxes_[threadIdx.x].open();
    Mailbox::announce();
  }

  /// After a barrier that follows the last delivery.
  __device__ void close() {
    if (threadIdx.x < mailboxes) boxes_[threadIdx.x].close();
  }

  /// Gives every block this one's `SortMemory::ends`.
  __device__ __forceinline__ void send_ends(int pass) {
    constexpr unsigned words = sizeof(SortMemory::ends) / sizeof(uint2);
    const auto* const own = reinterpret_cast<const uint2*>(SortMemory::get().ends);
    const auto* const row = reinterpret_cast<const uint2*>(ends_[pass % 2][blockIdx.x]);
    if (pass == 0) Mailbox::await_others();
    for (unsigned i = threadIdx.x; i < gridDim.x * words; i += blockDim.x) {
      boxes_[pass % 2].send(i / words, row + i % words, own[i % words]);
    }
  }

  /// Sends the ordered tile to the blocks whose stretches it falls in, and waits for this one's.
  __device__ __forceinline__ void swap_pairs(int pass, Digit digit, const Stretch& stretch,
                                             int expected) {
    SortMemory& memory = SortMemory::get();
    boxes_[pass % 2].receive(pass / 2, gridDim.x * sizeof(memory.ends));
    if (threadIdx.x < sort_digits) {
      memory.shifts[threadIdx.x] =
          keys_before(&ends_[pass % 2][0][0], gridDim.x, opaque(blockIdx.x), opaque(threadIdx.x)) -
          memory.start_of(threadIdx.x);
    }
    __syncthreads();
    // Exact, since the count times a stretch's length is below 2^32.
    const std::uint32_t reciprocal = UINT32_MAX / stretch.length + 1;
    empty_tile<1>(stretch.end - stretch.begin, digit, [&](std::uint32_t destination, uint2 pair) {
      const std::uint32_t block = __umulhi(destination, reciprocal);
      const std::uint32_t place = destination - block * stretch.length;
      boxes_[2].send(block, pairs() + place, pair);
      if (place == 0 && block > 0) boxes_[2].send(block - 1, pairs() + stretch.length, pair);
    });
    boxes_[2].receive(pass, expected * sizeof(uint2));
  }

 private:
  static constexpr int mailboxes = 3;

  // A block may be a pass ahead of another, so ends have two places and two mailboxes.
  std::uint16_t ends_[2][sort_group_blocks][sort_digits];
  Mailbox boxes_[mailboxes];
};

template <class Source>
__device__ __forceinline__ SortedKeys run_passes(ClusterPhases& phases, const Stretch& stretch,
                                                 Passes passes, const SortScratch& /*scratch*/,
                                                 Pairs out, const Source& first) {
  const PhasePlan& plan = phases.plan();
  const bool is_alone = gridDim.x == 1;
  SortInbox& inbox = SortInbox::get(plan);
  if (!is_alone) inbox.open();
  __syncthreads();
  const uint2* const sorted = is_alone ? SortMemory::get().tile() : inbox.pairs();
  const Tile tile{stretch.begin, static_cast<int>(stretch.end - stretch.begin), plan.lane_items};
  const int known = tile.size + (stretch.end < stretch.count ? 1 : 0);
  const SortedKeys keys{&sorted->x, 2, true};
  const SortedKeys values{&sorted->y, 2, true};
  const auto later = pair_source([&](LaneSpan span) { return keys.load(stretch, span, ~0U); },
                                 [&](LaneSpan span) { return values.load(stretch, span, 0); });

  for (int pass = 0; pass < passes.count; ++pass) {
    const Digit digit = passes.digit(pass);
    const auto source = pass_source(pass, first, later);
    TileOrder<ClusterPhases::spans> order(tile, digit, source);
    order.rank();
    order.add_up(source);
    if (!is_alone) inbox.send_ends(pass);
    order.place();
    is_alone ? __syncthreads() : inbox.swap_pairs(pass, digit, stretch, known);
  }

  for (int i = threadIdx.x; i < tile.size; i += blockDim.x) {
    out.keys[stretch.begin + i] = sorted[i].x;
    out.values[stretch.begin + i] = sorted[i].y;
  }
  __syncthreads();
  if (!is_alone) inbox.close();
  return keys;
}

}  // namespace cuembed::detail::cuda

// The gather-reduce engine's schedule for bags of one length. A lane group reduces a bag, or one of
// a few equal splits of it. Nothing crosses warps, so it needs few registers and no second launch.
#pragma once

#include "cuembed/detail/cuda/reduce/staging.cuh"

namespace cuembed::detail::cuda {

template <int N, int quads_in_flight, class Source, class Reducer>
struct BagWalker {
  using Staged = Quad<Source, Reducer>;

  const Lookups& lookups;
  const Reporter& report;
  const Source& source;
  const SegmentPlan& plan;
  LaneColumns<N> own;
  typename Reducer::template State<N> state{};

  /// The groups' quads are interleaved, which spreads them over the banks of shared memory.
  __device__ Staged* staged() const {
    return reduce_memory<Staged>() + warp_id() * plan.warp_quads + own.groups.group();
  }

  __device__ int split() const { return own.groups.group() & ((1 << plan.split_bits) - 1); }

  /// This group's bag in one of the warp's turns.
  __device__ std::uint32_t bag(int turn) const {
    const std::uint32_t warp = own.block * segment_block_warps + warp_id();
    return ((warp * plan.turns + turn) << plan.turn_bag_bits) +
           (own.groups.group() >> plan.split_bits);
  }

  /// Stages `count` of this group's slots, from `first` on.
  __device__ __forceinline__ void stage(int first, int count) const {
    const LaneGroups groups = own.groups;
    const int member = opaque(groups.member());
    LaneEntries<typename Reducer::Weight, lane_items> entries;
    CUEMBED_UNROLL
    for (int j = 0; j < lane_items; ++j) {
      const int slot = j * groups.lanes() + member;
      const int turn = plan.turn_of(slot);
      const int in_split = first + slot - turn * plan.split_slots;
      const std::uint32_t in_bag = split() * plan.split_slots + in_split;
      const bool exists = slot < count && in_bag < lookups.hotness && bag(turn) < lookups.batch;
      entries.position[j] = exists ? bag(turn) * lookups.hotness + in_bag : ~0U;
    }
    check_entries(lookups, report, gather<Use::once>(lookups.indices, entries.position), entries);
    __syncwarp();
    CUEMBED_UNROLL
    for (int j = 0; j < lane_items; ++j) {
      const unsigned i = j * groups.lanes() + member;
      if (i >= count) break;
      staged()[i / quad_items * groups.count()].set(i % quad_items, source, own.first_column(),
                                                    entries, j);
    }
    __syncwarp();
  }

  /// Each count of quads has straight code of its own, so that all its loads are in flight
  /// together.
  template <int batch = quads_in_flight>
  __device__ __forceinline__ void walk(const Staged* next, int quads) {
    const int step = own.groups.count();
#pragma unroll 1
    while (quads >= batch) {
      typename Staged::template Loaded<N> loaded[batch];
      CUEMBED_UNROLL
      for (int q = 0; q < batch; ++q)
        loaded[q] = next[q * step].template load<N>(source, own.column);
      CUEMBED_UNROLL
      for (int q = 0; q < batch; ++q) next[q * step].add_to(state, loaded[q]);
      quads -= batch;
      if (batch < quads_in_flight || quads == 0) return;
      next += batch * step;
    }
    if constexpr (batch > 1) walk<batch - 1>(next, quads);
  }
};

template <int N, int quads_in_flight, int resident_blocks, class Source, class Reducer, class Sink>
__global__ void __launch_bounds__(segment_threads,
                                  blocks_that_fit(segment_threads, resident_blocks))
    by_segment_kernel(const Lookups lookups, const Reporter report, const Source source,
                      const FastPathSink<typename Source::Element, Sink> sink,
                      const SegmentPlan plan, Overlap overlap) {
  using Walker = BagWalker<N, quads_in_flight, Source, Reducer>;
  if (!overlap.begin()) return;
  Walker walker{lookups, report, source, plan, LaneColumns<N>(plan.grid, blockIdx.x)};
  const LaneGroups groups = walker.own.groups;
  int first = 0;
  int turn = 0;
  do {
    const int count = min(plan.split_slots - first, plan.round);
    if (turn == 0) walker.stage(first, count * plan.turns);
    const int quads = static_cast<unsigned>(count) / quad_items;
    walker.walk(walker.staged() + turn * quads * groups.count(), quads);
    first += count;
    if (first < plan.split_slots) continue;

#pragma unroll 1
    for (int bit = 0; bit < plan.split_bits; ++bit) {
      walker.state.merge(from_lane(walker.state, lane_id() + (groups.lanes() << bit)));
    }
    if (walker.bag(turn) < lookups.batch && walker.split() == 0 && walker.own.active) {
      sink.use([&](const auto& to) {
        to.template write<PortableMath>(walker.bag(turn), walker.own.column, walker.state);
      });
    }
    walker.state = {};
    first = 0;
    ++turn;
  } while (turn < plan.turns);
}

template <int N, class Reducer, class Source, class Sink>
void launch_by_segment(CudaContext& context, SegmentPlan plan, const Lookups& lookups,
                       const Source& source, const Sink& sink) {
  plan.grid.cut_row(source.width() / N);
  using T = typename Source::Element;
  constexpr bool sums_full_loads = N * sizeof(T) == 16 && std::is_same_v<Reducer, Sum<Wide<T>>>;
  constexpr KernelShape shape =
      sums_full_loads && Source::column_bits == 4
          ? nibble_segment_shape
          : pick_segment_shape(piece_bytes<Source, N>, sizeof(typename Reducer::template State<N>));
  auto kernel =
      by_segment_kernel<N, shape.quads_in_flight, shape.resident_blocks, Source, Reducer, Sink>;
  if constexpr (sums_full_loads) {
    constexpr KernelShape other = short_segment_shape;
    if (plan.round == quad_items) {
      kernel =
          by_segment_kernel<N, other.quads_in_flight, other.resident_blocks, Source, Reducer, Sink>;
    }
  }
  const Overlap overlap = context.overlap;
  launch(context, kernel,
         {overlap.blocks_for(plan.grid.all_blocks()), segment_threads,
          segment_block_warps * plan.warp_quads * sizeof(Quad<Source, Reducer>)},
         lookups, context.report, source, FastPathSink<T, Sink>(sink), plan, overlap);
}

}  // namespace cuembed::detail::cuda

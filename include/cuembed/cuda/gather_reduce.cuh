// The gather-reduce engine: for each segment, sink(segment, reduce of its source rows).
//
// A warp takes a chunk of the item stream in one column slice. In each round its lanes read and
// check 128 items together and stage them in shared memory; then each lane group walks its share
// with several row loads in flight. Segments that cross groups are joined with shuffles.
//
// By segment, chunks are whole bags and that is all. By chunk, what crosses warps is joined in
// shared memory, and what crosses blocks by a second launch.
#pragma once

#include <algorithm>

#include "cuembed/core/sinks.hpp"
#include "cuembed/cuda/carries.cuh"

namespace cuembed::detail::cuda {

#ifndef TUNE_U
#define TUNE_U 4
#define TUNE_B 8
#endif
inline constexpr int rows_in_flight = TUNE_U;

template <class Source, class Reducer>
struct alignas(16) StagedItem {
  typename Source::Row row;
  typename Reducer::Tag tag;
  std::uint32_t ends;
};

/// A gap after every 8 items keeps groups that read in step out of each other's banks.
CUEMBED_HD constexpr int staging_slot(int item) { return item + item / 8; }

/// A block's shared memory: each warp's staged round and, by chunk, its carries.
template <class Item, class State>
struct BlockMemory {
  static constexpr int staged_slots = staging_slot(round_items);
  static constexpr std::size_t staged_bytes = reduce_block_warps * staged_slots * sizeof(Item);

  static std::size_t bytes(const ReducePlan& plan) {
    const std::size_t states = std::size_t{2 * reduce_block_warps} << plan.lane_bits;
    return staged_bytes + (plan.has_carries()
                               ? states * sizeof(State) + reduce_block_warps * sizeof(std::uint32_t)
                               : 0);
  }

  __device__ static char* base() {
    extern __shared__ uint4 reduce_memory[];
    return reinterpret_cast<char*>(reduce_memory);
  }

  __device__ static Item* staged() {
    return reinterpret_cast<Item*>(base()) + warp_id() * staged_slots;
  }

  __device__ static Carries<State> carries(int lanes) {
    State* const heads = reinterpret_cast<State*>(base() + staged_bytes);
    State* const tails = heads + reduce_block_warps * lanes;
    return {heads, tails, reinterpret_cast<std::uint32_t*>(tails + reduce_block_warps * lanes),
            lanes};
  }
};

/// One lane's walk over its warp's chunk, for the N columns from `column`.
template <int N, class Source, class Reducer, class Sink>
struct ChunkWalker {
  using State = typename Reducer::template State<N>;
  using Item = StagedItem<Source, Reducer>;
  using Memory = BlockMemory<Item, State>;

  const Source& source;
  const Sink& sink;
  LaneGroups groups;
  int column;
  /// False for lanes past the row's end. They read the slice's first columns and write nothing.
  bool active;
  /// Whether a segment may have begun before the chunk and has not ended yet.
  bool awaits_head;
  /// In the first group, the segment that earlier rounds left unfinished.
  State state{};

  template <class Weight>
  __device__ __forceinline__ void stage(const LaneItems<Weight>& items) const {
    __syncwarp();
    CUEMBED_UNROLL
    for (int j = 0; j < lane_items; ++j) {
      const bool present = items.id[j] >= 0;
      Memory::staged()[staging_slot(j * warp_lanes + lane_id())] = {
          present ? source.locate(items.id[j], items.position[j]) : Source::absent(),
          present ? Reducer::tag(items.weight[j], items.position[j]) : Reducer::absent(),
          items.ends[j]};
    }
    __syncwarp();
  }

  __device__ __forceinline__ void walk_round(int count) {
    // A group's first segment may have begun in an earlier group, so it waits for the join.
    State head{};
    std::uint32_t head_segment = no_segment;
    const int share = round_up(groups.share(count), rows_in_flight);
    const int first = groups.group() * share;
    const int last = min(first + share, count);
    for (int i = first; i < last; i += rows_in_flight) {
      const Item* const items = Memory::staged() + staging_slot(i);
      vec<typename Source::Element, N> rows[rows_in_flight];
      CUEMBED_UNROLL
      for (int u = 0; u < rows_in_flight; ++u)
        rows[u] = source.template load<N>(items[u].row, column);
      CUEMBED_UNROLL
      for (int u = 0; u < rows_in_flight; ++u) {
        state.template add<PortableMath>(rows[u], items[u].tag);
        const std::uint32_t segment = items[u].ends;
        if (segment == no_segment) continue;
        if (head_segment == no_segment) {
          head = state;
          head_segment = segment;
        } else {
          write(segment, state);
        }
        state = {};
      }
    }
    join_groups(head, head_segment);
  }

  __device__ __forceinline__ void write(std::uint32_t segment, const State& whole) const {
    if (active) sink.template write<PortableMath>(segment, column, whole);
  }

  __device__ __forceinline__ void join_groups(State head, std::uint32_t head_segment) {
    const bool closed = head_segment != no_segment;
    if (groups.count() > 1) {
      // Each group takes what is open before it; the first takes what is open after the last.
      const State open = from_lane(scan_groups(groups, state, closed), lane_id() - groups.lanes());
      if (groups.group() > 0) head = merged(open, head);
      state = groups.group() == 0 ? open : State{};
    }
    const unsigned closed_lanes = __ballot_sync(all_lanes, closed);
    if (closed) {
      if (awaits_head && groups.group() == (__ffs(closed_lanes) - 1) >> groups.lane_bits) {
        const Carries<State> warps = Memory::carries(groups.lanes());
        warps.heads[warp_id() * groups.lanes() + groups.member()] = head;
        if (groups.member() == 0) warps.segments[warp_id()] = head_segment;
      } else {
        write(head_segment, head);
      }
    }
    awaits_head = awaits_head && closed_lanes == 0;
  }

  /// Finishes the segments that lie within the block, and leaves the rest in `blocks`.
  __device__ __forceinline__ void join_warps(const Carries<State>& blocks, int block) const {
    const Carries<State> warps = Memory::carries(groups.lanes());
    const int own = warp_id() * groups.lanes() + groups.member();
    if (groups.group() == 0) warps.tails[own] = state;
    if (awaits_head && lane_id() == 0) warps.segments[warp_id()] = no_segment;
    __syncthreads();

    const bool is_last = warp_id() == reduce_block_warps - 1;
    if (awaits_head && !is_last) return;
    const OpenSegment<State> open = open_before<1>(warps, warp_id(), groups, groups.member());
    if (groups.group() != 0 || !active) return;
    const std::int64_t slot = std::int64_t{block} * blocks.pieces + column / N;
    if (is_last) blocks.tails[slot] = awaits_head ? merged(open.state, state) : state;
    const std::uint32_t segment = warps.segments[warp_id()];
    if (!open.is_complete && column == 0) blocks.segments[block] = segment;
    if (awaits_head) return;
    const State whole = merged(open.state, warps.heads[own]);
    if (open.is_complete) {
      write(segment, whole);
    } else {
      blocks.heads[slot] = whole;
    }
  }
};

/// Blocks for each multiprocessor, which caps the registers: as many as run without spilling.
template <class Reducer>
inline constexpr int resident_blocks = 4;
template <class Acc>
inline constexpr int resident_blocks<Sum<Acc>> = TUNE_B;
template <class Acc>
inline constexpr int resident_blocks<SumAndTotal<Acc>> = 6;

template <int N, class Items, class Source, class Reducer, class Sink,
          class State = typename Reducer::template State<N>>
__global__ void __launch_bounds__(reduce_block_warps* warp_lanes, resident_blocks<Reducer>)
    gather_reduce_kernel(const Items items, const Source source, const Sink sink,
                         const ReducePlan plan, const Carries<State> carries, int pieces) {
  await_earlier_kernels();
  const LaneGroups groups{plan.lane_bits};
  const unsigned inner =
      plan.slice_by_slice ? plan.blocks : (pieces + groups.lanes() - 1) >> plan.lane_bits;
  const int slice = static_cast<int>(plan.slice_by_slice ? blockIdx.x / inner : blockIdx.x % inner);
  const int block = static_cast<int>(plan.slice_by_slice ? blockIdx.x % inner : blockIdx.x / inner);
  const int piece = slice * groups.lanes() + groups.member();
  const bool active = piece < pieces;
  ChunkWalker<N, Source, Reducer, Sink> walker{
      source, sink,
      groups, (active ? piece : slice * groups.lanes()) * N,
      active, plan.has_carries()};

  const std::uint32_t size = items.size();
  const std::uint32_t chunk =
      plan.has_carries()
          ? round_up<std::uint32_t>((size - min(size, 1U)) / (plan.blocks * reduce_block_warps) + 1,
                                    groups.count() * rows_in_flight)
          : plan.whole_bag_items;
  const std::uint64_t start = std::uint64_t{chunk} * (block * reduce_block_warps + warp_id());
  if (start < size) {
    auto first = static_cast<std::uint32_t>(start);
    auto cursor = items.seek(first, slice);
    for (std::uint32_t left = min(chunk, size - first); left > 0;) {
      const auto count = static_cast<int>(min(left, std::uint32_t{round_items}));
      walker.stage(items.template read<typename Reducer::Weight>(cursor, first, count));
      walker.walk_round(count);
      first += count;
      left -= count;
    }
  }
  if (plan.has_carries()) walker.join_warps(carries, block);
}

template <int N, class Reducer, class Items, class Source, class Sink>
void launch_gather_reduce(CudaContext& context, const ReducePlan& plan, const Items& items,
                          const Source& source, const Sink& sink, std::int64_t finish_threads) {
  using State = typename Reducer::template State<N>;
  const int pieces = source.width() / N;
  const Carries<State> carries = take_carries<State>(context, plan, pieces);
  launch(context, gather_reduce_kernel<N, Items, Source, Reducer, Sink>,
         {std::int64_t{plan.blocks} * ceil_div(pieces, 1 << plan.lane_bits),
          reduce_block_warps * warp_lanes,
          BlockMemory<StagedItem<Source, Reducer>, State>::bytes(plan)},
         items, source, sink, plan, carries, pieces);
  if (!plan.has_carries()) return;

  const LaneGroups groups{lane_bits_for(pieces, context.tuning.join_lanes)};
  const std::int64_t warps =
      std::max(std::int64_t{plan.blocks} * ceil_div(pieces, 1 << groups.lane_bits),
               std::min<std::int64_t>(finish_threads / warp_lanes, context.tuning.finish_warps));
  launch(context, join_blocks_kernel<N, State, Items, Sink>,
         {ceil_div<std::int64_t>(warps, join_block_warps), join_block_warps * warp_lanes}, items,
         sink, carries, plan.blocks, groups);
}

template <class Reducer, class Source>
inline constexpr bool is_common_reduction = false;
template <class T>
inline constexpr bool is_common_reduction<Sum<Wide<T>>, MatrixRows<T>> = true;
template <class T>
inline constexpr bool is_common_reduction<SumAndTotal<Wide<T>>, MatrixRows<T>> = true;

/// `finish_threads` is about how many threads the stream's `finish` can use.
template <class Reducer, class Items, class Source, class Sink>
void reduce_items(CudaContext& context, const ReducePlan& plan, const Items& items,
                  const Source& source, const Sink& sink, std::int64_t finish_threads = 0) {
  using T = typename Source::Element;
  const auto run = [&](auto columns) {
    launch_gather_reduce<decltype(columns)::value, Reducer>(context, plan, items, source, sink,
                                                            finish_threads);
  };
  if constexpr (std::is_same_v<Source, PositionValues>) {
    run(std::integral_constant<int, 1>{});
  } else {
    const int access = std::min(source.access_width(), sink.access_width());
    with_columns_per_lane<T, is_common_reduction<Reducer, Source>>(
        columns_per_lane(access, sizeof(T)), run);
  }
}

template <class Source>
RowShape row_shape(const Source& source) {
  return {source.width(), sizeof(typename Source::Element)};
}

/// Over fixed or CSR bags.
template <class Source, class Reducer, class Sink>
void gather_reduce(CudaContext& context, const Lookups& lookups, const Source& source,
                   Reducer /*reducer*/, const Sink& sink) {
  const ReducePlan plan = plan_reduce(context.tuning, lookups, row_shape(source));
  if (lookups.layout == Layout::fixed) {
    const FixedItems items{lookups, context.report, Divisor(lookups.hotness)};
    reduce_items<Reducer>(context, plan, items, source, sink);
  } else {
    reduce_items<Reducer>(context, plan, RaggedItems{lookups, context.report}, source, sink);
  }
}

template <class Source, class Reducer, class Sink>
void gather_reduce(CudaContext& context, const RunSegments& segments, const Source& source,
                   Reducer /*reducer*/, const Sink& sink) {
  const RowShape row = row_shape(source);
  const ReducePlan plan = plan_reduce(context.tuning.backward, segments.runs.nnz, 0, row);
  const std::int64_t spare_rows =
      segments.compressed ? segments.grad.values.rows - segments.runs.nnz : 0;
  reduce_items<Reducer>(context, plan, RunItems{segments, context.report}, source, sink,
                        spare_rows * row.width);
}

}  // namespace cuembed::detail::cuda

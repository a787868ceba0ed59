// A warp's walk over its chunk of an item stream, in one column slice.
//
// It stages 128 items in each round, and gives each lane group an equal share of them. The first
// segment that ends in a share, its head, may have begun earlier. Such segments are joined across
// lane groups with shuffles, and across a block's warps in shared memory.
#pragma once

#include "cuembed/detail/cuda/reduce/chunks/carries.cuh"

namespace cuembed::detail::cuda {

template <class Source, class Reducer>
struct QuadWithEnds : Quad<Source, Reducer> {
  QuadRows ends;
};

/// An odd count of 16-byte words spreads the groups' quads over the banks of shared memory.
template <class Base, bool pads = sizeof(Base) % 32 == 0>
struct Padded : Base {};
template <class Base>
struct Padded<Base, true> : Base {
  uint4 padding;
};

/// The shared memory of one warp.
template <class Staged, class State>
struct ChunkMemory {
  union {
    Staged staged[round_items / quad_items];
    /// After the last round, this holds the partial result that follows the chunk's last segment
    /// end.
    State tail[warp_lanes];
  };
  /// A group's first segment of a round may have begun in an earlier group, so it awaits the join.
  State group_heads[warp_lanes];
  /// The first segment that ends in the chunk, `no_head` or `no_segment`.
  std::uint32_t head_segment;

  static std::size_t bytes(int lane_bits) {
    return chunk_block_warps * (sizeof(ChunkMemory) + (sizeof(State) << lane_bits));
  }

  __device__ static ChunkMemory& of(int warp) { return reduce_memory<ChunkMemory>()[warp]; }

  /// The chunk's partial result for `head_segment`, in this lane's columns.
  __device__ static State& own_head(LaneGroups groups) {
    auto* const heads = reinterpret_cast<State*>(&of(chunk_block_warps));
    return heads[warp_id() * groups.lanes() + groups.member()];
  }
};

/// A sink's own code is long, so a walk has one copy of it for all the places that end a segment.
template <class Job>
__device__ __noinline__ void write_row(std::uint32_t segment, int column,
                                       typename Job::State whole) {
  Job::own().sink.sink.template write<PortableMath>(segment, column, whole);
}

/// One lane's walk over its warp's chunk.
template <class Job>
struct ChunkWalker {
  static constexpr int N = Job::columns;
  using State = typename Job::State;
  using Staged = Padded<QuadWithEnds<typename Job::Source, typename Job::Reducer>>;
  using Loaded = typename Staged::template Loaded<N>;
  using Memory = ChunkMemory<Staged, State>;

  const Job& job;
  LaneColumns<N> columns;
  /// Whether a segment may have begun before the chunk and has not ended yet.
  bool awaits_head = true;
  /// The running result. Between rounds, the first group's holds the segment that is still
  /// unfinished.
  State state{};

  __device__ __forceinline__ void walk() {
    // The shuffle tells the compiler that the warp's lanes take all branches together.
    const std::uint32_t number = columns.block * chunk_block_warps + from_lane(warp_id(), 0);
    auto cursor = job.items.seek({number, job.grid.chunk_fraction}, columns.groups, columns.slice);
    awaits_head = cursor.may_have_begun();
    if (lane_id() == 0) Memory::of(warp_id()).head_segment = awaits_head ? no_segment : no_head;
    while (!cursor.is_done()) {
      const int count = stage(cursor);
      if (!Job::reads_bags || count > 0) walk_round(count);
    }
    join_warps(job.carries);
  }

  /// Stages the next round, and returns its count of items. Prefetching its rows here would make
  /// skewed batches up to four times slower, since a hot row's requests then all reach L2. Even a
  /// prefetch through L1 makes them up to 1.6 times slower.
  __device__ __forceinline__ int stage(typename Job::Items::Cursor& cursor) const {
    using Weight = typename Job::Reducer::Weight;
    Staged* const staged = Memory::of(opaque(warp_id())).staged;
    const auto stage_rows = [&](const auto& items) {
      const unsigned lane = opaque(lane_id());
      const typename Job::Source source = job.source;
      CUEMBED_UNROLL
      for (int j = 0; j < lane_items; ++j) {
        Staged& quad = staged[(j * warp_lanes + lane) / quad_items];
        quad.set(lane % quad_items, source, columns.first_column(), items, j);
        if constexpr (!Job::reads_bags) quad.ends[lane % quad_items] = items.ends[j];
      }
      __syncwarp();
      return items.count;
    };
    if constexpr (Job::reads_bags) {
      __syncwarp();
      staged[opaque(lane_id())].ends = QuadRows::filled(no_segment);
      __syncwarp();
      const auto items = job.items.template read<Weight>(cursor, [&](unsigned item, auto bag) {
        staged[item / quad_items].ends[item % quad_items] = bag;
      });
      stage_rows(items);
      write_empty_bags(items);
      return items.count;
    } else {
      const auto items = job.items.template read<Weight>(cursor);
      __syncwarp();
      return stage_rows(items);
    }
  }

  template <class Weight>
  __device__ __forceinline__ void write_empty_bags(const LaneBags<Weight>& items) const {
    if (!__any_sync(all_lanes, items.empty_bags != 0)) return;
    const LaneGroups groups{opaque(columns.groups.lane_bits)};
#pragma unroll 1
    for (int first = 0; first < items.bags; first += groups.count()) {
      const unsigned bag = first + groups.group();
      const unsigned of_lane = from_lane(items.empty_bags, bag % warp_lanes);
      if (((of_lane >> bag / warp_lanes) & 1U) != 0) write(items.first_bag + bag, State{});
    }
  }

  __device__ __forceinline__ void walk_round(int count) {
    const LaneGroups groups{opaque(columns.groups.lane_bits)};
    int quads = groups.share(ceil_div(count, quad_items));
    const Staged* const staged = Memory::of(opaque(warp_id())).staged;
    const int first = groups.group() * quads;
    const Staged* next = staged + first;

    // A bit for each quad says whether its last item ends a segment, or an earlier one does.
    const QuadRows ends = staged[lane_id()].ends;
    const unsigned ends_last = __ballot_sync(all_lanes, ends[3] != no_segment);
    const unsigned ends_inside =
        __ballot_sync(all_lanes, (ends[0] & ends[1] & ends[2]) != no_segment);
    // The first group looks at the round's last item, since it takes over what that leaves open.
    const bool follows_end =
        ((ends_last >> ((first == 0 ? groups.count() * quads : first) - 1)) & 1U) != 0;
    const bool needs_join = __any_sync(all_lanes, !follows_end) || awaits_head;
    std::uint32_t head = (first == 0 ? !awaits_head : follows_end) ? no_head : no_segment;
    // The same for the quads that the groups take together, from the next ones on.
    unsigned any_end = or_of_lanes((ends_last | ends_inside) >> first);
    unsigned inner_end = or_of_lanes(ends_inside >> first);
    const auto advance = [&](int by) { quads -= by, next += by, any_end >>= by, inner_end >>= by; };

    prefetch(next);
#pragma unroll 1
    while (quads > 0) {
      if constexpr (Job::shape.quads_in_flight > 1) {
        if (quads > 1 && ((any_end & 1U) | (inner_end & 2U)) == 0) {
          add_quads<2>(next);
          if ((any_end & 2U) != 0) {
            const std::uint32_t end = next[1].ends[quad_items - 1];
            pass(end, head, [&] { write(end, state); });
          }
          advance(2);
          continue;
        }
        // This gains up to a tenth on 16-bit rows. With float32 it spills, and loses as much.
        if constexpr (decltype(job.sink)::may_store && sizeof(typename Job::Element) == 2) {
          if (quads > 1 && job.sink.is_fast != 0) {
            store_quads<2>(next, head);
            advance(2);
            continue;
          }
        }
      }
      if (quads > 1) prefetch(next + 1);
      if ((any_end & 1U) == 0) {
        add_quads<1>(next);
      } else {
        finish_quad(*next, head);
      }
      advance(1);
    }
    if (needs_join) join_groups(head);
  }

  template <int count>
  __device__ __forceinline__ void add_quads(const Staged* quads) {
    Loaded loaded[count];
    CUEMBED_UNROLL
    for (int q = 0; q < count; ++q)
      loaded[q] = quads[q].template load<N>(job.source, columns.column);
    CUEMBED_UNROLL
    for (int q = 0; q < count; ++q) quads[q].add_to(state, loaded[q]);
  }

  __device__ __forceinline__ void prefetch(const Staged* quad) const {
    if constexpr (is_update<typename Job::Sink>) {
      if (job.sink.is_fast == 0) prefetch_rows<Job>(quad->ends, columns.column);
    }
  }

  /// Call this after adding an item. If the item ends a segment, it calls `finish` and starts the
  /// next. The group's first segment of the round may have begun earlier, so it is kept as the
  /// `head` instead.
  template <class Finish>
  __device__ __forceinline__ void pass(std::uint32_t end, std::uint32_t& head,
                                       const Finish& finish) {
    const bool is_end = end != no_segment;
    if (is_end && head == no_segment) Memory::of(warp_id()).group_heads[lane_id()] = state;
    if (is_end && head != no_segment) finish();
    head = head == no_segment ? end : head;
    state = zeros_if(is_end, state);
  }

  __device__ __forceinline__ void update_quad(const Staged& quad, std::uint32_t& head, Use use) {
    const QuadRows ends = quad.ends;
    FastUpdate<Job, quad_items> update(ends, columns.column, use);
    const Loaded loaded = quad.template load<N>(job.source, columns.column);
    // This keeps the compiler from moving the rows' loads behind the first use of a gradient.
    __syncwarp();
    const auto tags = quad.tags;
    vec<State, quad_items> sums;
    QuadRows finished = QuadRows::filled(no_segment);
    CUEMBED_UNROLL
    for (int i = 0; i < quad_items; ++i) {
      state.template add<PortableMath>(loaded[i], tags[i]);
      sums[i] = state;
      pass(ends[i], head, [&] { finished[i] = ends[i]; });
    }
    update.update(finished, columns.active, sums);
  }

  /// Adds quads, with all their loads in flight, and gives the segments that end in them to the
  /// fast store.
  template <int count>
  __device__ __forceinline__ void store_quads(const Staged* quads, std::uint32_t& head) {
    Loaded loaded[count];
    CUEMBED_UNROLL
    for (int q = 0; q < count; ++q)
      loaded[q] = quads[q].template load<N>(job.source, columns.column);
    const auto to = job.sink.fast;
    CUEMBED_UNROLL
    for (int q = 0; q < count; ++q) {
      const auto ends = quads[q].ends;
      const auto tags = quads[q].tags;
      CUEMBED_UNROLL
      for (int i = 0; i < quad_items; ++i) {
        state.template add<PortableMath>(loaded[q][i], tags[i]);
        pass(ends[i], head,
             [&] { deliver<Job>(to, ends[i], columns.column, columns.active, state); });
      }
    }
  }

  /// Adds a quad in which some group ends a segment.
  __device__ __forceinline__ void finish_quad(const Staged& quad, std::uint32_t& head) {
    if constexpr (decltype(job.sink)::may_update) {
      if (job.sink.is_fast != 0) {
        // Each kind of load has its own copy of the code. Otherwise both are issued, with opposite
        // predicates, and the second waits for the first and holds up the gradients' loads.
        const bool is_once = sizeof(Loaded) == 16 * quad_items &&
                             FastUpdate<Job, quad_items>::use_of_rows() == Use::once;
        return is_once ? update_quad(quad, head, Use::once) : update_quad(quad, head, Use::again);
      }
    }
    if constexpr (decltype(job.sink)::may_store) {
      if (job.sink.is_fast != 0) return store_quads<1>(&quad, head);
    }
    Loaded loaded = quad.template load<N>(job.source, columns.column);
    auto ends = quad.ends;
    auto tags = quad.tags;
    // Every other sink is long, so the loop is not unrolled around it.
#pragma unroll 1
    for (int turn = 0; turn < quad_items; ++turn) {
      state.template add<PortableMath>(loaded[0], tags[0]);
      pass(ends[0], head,
           [&] { deliver<Job>(job.sink.sink, ends[0], columns.column, columns.active, state); });
      // The items move up, since registers cannot be indexed.
      CUEMBED_UNROLL
      for (int i = 1; i < quad_items; ++i) {
        loaded[i - 1] = loaded[i];
        tags[i - 1] = tags[i];
        ends[i - 1] = ends[i];
      }
    }
  }

  __device__ __forceinline__ void write(std::uint32_t segment, const State& whole) const {
    // With narrower loads, the registers that the fast update takes cost more than it gains.
    if constexpr (decltype(job.sink)::may_update && sizeof(Loaded) == 16 * quad_items) {
      if (job.sink.is_fast != 0 && !job.sink.sink.has_row_state()) {
        return FastUpdate<Job, 1>({segment}, columns.column, FastUpdate<Job, 1>::use_of_rows())
            .update({segment}, columns.active, {whole});
      }
    }
    job.sink.use([&](const auto& to) {
      if constexpr (Job::reads_bags && std::is_same_v<decltype(to), const typename Job::Sink&>) {
        if (columns.active) write_row<Job>(segment, columns.column, whole);
      } else {
        deliver<Job>(to, segment, columns.column, columns.active, whole);
      }
    });
  }

  __device__ __forceinline__ void join_groups(std::uint32_t head) {
    const LaneGroups groups{opaque(columns.groups.lane_bits)};
    const bool closed = head != no_segment;
    // Each group receives the unfinished segment of the groups before it. The first receives that
    // of the last, to carry into the next round.
    const State open = from_lane(scan_groups(groups, state, closed), lane_id() - groups.lanes());
    state = zeros_if(groups.group() != 0, open);
    const unsigned closed_lanes = __ballot_sync(all_lanes, closed);
    if (is_segment(head)) {
      Memory& memory = Memory::of(warp_id());
      const State whole =
          merged(zeros_if(groups.group() == 0, open), memory.group_heads[lane_id()]);
      if (awaits_head && groups.group() == (__ffs(closed_lanes) - 1) >> groups.lane_bits) {
        Memory::own_head(groups) = whole;
        if (groups.member() == 0) memory.head_segment = head;
      } else {
        write(head, whole);
      }
    }
    awaits_head = awaits_head && closed_lanes == 0;
  }

  /// Finishes the segments that lie within the block, and leaves the carries of the others in
  /// `blocks` for the second launch.
  __device__ __forceinline__ void join_warps(const Carries<State>& blocks) const {
    Memory& memory = Memory::of(warp_id());
    __syncwarp();
    memory.tail[lane_id()] = state;
    __syncthreads();

    const bool is_last = warp_id() == chunk_block_warps - 1;
    if ((awaits_head && !is_last) || columns.groups.group() != 0) return;
    State open{};
    bool began_here = false;
#pragma unroll 1
    for (int warp = 0; warp < warp_id(); ++warp) {
      const bool closed = Memory::of(warp).head_segment != no_segment;
      open = merged(zeros_if(closed, open), Memory::of(warp).tail[lane_id()]);
      began_here = began_here || closed;
    }
    const std::int64_t slot = std::int64_t{columns.block} * blocks.pieces + columns.column / N;
    if (is_last && columns.active) blocks.tails[slot] = merged(zeros_if(!awaits_head, open), state);
    const std::uint32_t head = memory.head_segment;
    if (!began_here && lane_id() == 0) {
      const int slice = job.grid.is_serial ? 0 : columns.slice;
      blocks.segments[slice * job.grid.blocks + columns.block] = head;
    }
    if (!is_segment(head)) {
      // The second launch of runs reads every head.
      if (!Job::reads_bags && !began_here && columns.active) blocks.heads[slot] = open;
      return;
    }
    const State whole = merged(open, Memory::own_head(columns.groups));
    if (began_here) {
      write(head, whole);
    } else if (columns.active) {
      blocks.heads[slot] = whole;
    }
  }
};

}  // namespace cuembed::detail::cuda

// The gather-reduce engine's schedule for segments of any length.
//
// A warp takes an equal chunk of the item stream in one column slice, and stages 128 items in each
// round. Segments that cross lane groups are joined with shuffles, those that cross warps in shared
// memory, and those that cross blocks by a second launch. A small forward costs the host more than
// the GPU, so it joins its blocks in the first launch, behind a grid barrier and in the same order.
#pragma once

#include <algorithm>

#include "cuembed/detail/cuda/reduce/carries.cuh"

namespace cuembed::detail::cuda {

template <class Source, class Reducer>
struct ChunkQuad : Quad<Source, Reducer> {
  vec<std::uint32_t, quad_items> ends;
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
  /// The first segment that ends in the chunk, or `no_segment`.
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

/// One lane's walk over its warp's chunk.
template <class Job>
struct ChunkWalker {
  static constexpr int N = Job::columns;
  static constexpr int quads_in_flight = Job::shape.quads_in_flight;
  using State = typename Job::State;
  using Staged = ChunkQuad<typename Job::Source, typename Job::Reducer>;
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
    const std::uint32_t size = job.items.size();
    const std::uint32_t unit = columns.groups.count() * quad_items;
    const std::uint32_t chunk =
        ((size - min(size, 1U)) / (job.grid.blocks * chunk_block_warps) + unit) & -unit;
    const std::uint64_t start =
        std::uint64_t{chunk} * (columns.block * chunk_block_warps + warp_id());
    if (start < size) {
      auto first = static_cast<std::uint32_t>(start);
      const std::uint32_t last = first + min(chunk, size - first);
      auto cursor = job.items.seek(first, columns.slice);
      while (first < last) {
        const auto count = static_cast<int>(min(last - first, std::uint32_t{round_items}));
        stage(job.items.template read<typename Job::Reducer::Weight>(cursor, first, count));
        walk_round(count);
        first += count;
      }
    }
    join_warps(job.carries);
  }

  template <class Weight>
  __device__ __forceinline__ void stage(const LaneItems<Weight>& items) const {
    const unsigned lane = opaque(lane_id());
    Staged* const own = Memory::of(warp_id()).staged + lane / quad_items;
    __syncwarp();
    CUEMBED_UNROLL
    for (int j = 0; j < lane_items; ++j) {
      Staged& quad = own[j * warp_lanes / quad_items];
      quad.set(lane % quad_items, job.source, columns.first_column(), items, j);
      quad.ends[lane % quad_items] = items.ends[j];
    }
    __syncwarp();
  }

  __device__ __forceinline__ void walk_round(int count) {
    std::uint32_t head = no_segment;
    int quads = columns.groups.share(ceil_div(count, quad_items));
    const Staged* next = Memory::of(warp_id()).staged + columns.groups.group() * quads;
    prefetch(next);
#pragma unroll 1
    for (; quads > 0; quads -= quads_in_flight, next += quads_in_flight) {
      if constexpr (decltype(job.sink)::may_update) {
        if (job.sink.is_fast != 0 && __any_sync(all_lanes, names_any(next->ends))) {
          // Each kind of load has its own copy of the code. Otherwise both are issued, with
          // opposite predicates, and the second waits for the first and holds up the gradients'
          // loads.
          const bool is_once = sizeof(Loaded) == 16 * quad_items &&
                               FastUpdate<Job, quad_items>::use_of_rows() == Use::once;
          is_once ? update_quad(*next, head, Use::once) : update_quad(*next, head, Use::again);
          continue;
        }
      }
      Loaded loaded[quads_in_flight];
      CUEMBED_UNROLL
      for (int q = 0; q < quads_in_flight; ++q) {
        if (q == 0 || q < quads) loaded[q] = next[q].template load<N>(job.source, columns.column);
      }
      if (quads > 1) prefetch(next + 1);
      CUEMBED_UNROLL
      for (int q = 0; q < quads_in_flight; ++q) {
        if (q == 0 || q < quads) consume(next[q], loaded[q], head);
      }
    }
    join_groups(head);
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
    static_assert(quads_in_flight == 1);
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

  __device__ __forceinline__ void consume(const Staged& quad, Loaded loaded, std::uint32_t& head) {
    auto ends = quad.ends;
    if (!__any_sync(all_lanes, names_any(ends))) return quad.add_to(state, loaded);
    auto tags = quad.tags;
    job.sink.use([&](const auto& to) {
      // Every sink but the fast store is long, so the loop is not unrolled around it.
      constexpr int unrolled =
          std::is_same_v<decltype(to), const typename Job::Sink&> ? 1 : quad_items;
#pragma unroll unrolled
      for (int turn = 0; turn < quad_items; ++turn) {
        state.template add<PortableMath>(loaded[0], tags[0]);
        pass(ends[0], head,
             [&] { deliver<Job>(to, ends[0], columns.column, columns.active, state); });
        // The items move up, since registers cannot be indexed.
        CUEMBED_UNROLL
        for (int i = 1; i < quad_items; ++i) {
          loaded[i - 1] = loaded[i];
          tags[i - 1] = tags[i];
          ends[i - 1] = ends[i];
        }
      }
    });
  }

  __device__ __forceinline__ void write(std::uint32_t segment, const State& whole) const {
    // With narrower loads, the registers that the fast update takes cost more than it gains.
    if constexpr (decltype(job.sink)::may_update && sizeof(Loaded) == 16 * quad_items) {
      if (job.sink.is_fast != 0 && !job.sink.sink.has_row_state()) {
        return FastUpdate<Job, 1>({segment}, columns.column, FastUpdate<Job, 1>::use_of_rows())
            .update({segment}, columns.active, {whole});
      }
    }
    job.sink.use(
        [&](const auto& to) { deliver<Job>(to, segment, columns.column, columns.active, whole); });
  }

  __device__ __forceinline__ void join_groups(std::uint32_t head) {
    const LaneGroups groups = columns.groups;
    const bool closed = head != no_segment;
    // Each group receives the unfinished segment of the groups before it. The first receives that
    // of the last, to carry into the next round.
    const State open = from_lane(scan_groups(groups, state, closed), lane_id() - groups.lanes());
    state = zeros_if(groups.group() != 0, open);
    const unsigned closed_lanes = __ballot_sync(all_lanes, closed);
    if (closed) {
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
    if (awaits_head && lane_id() == 0) memory.head_segment = no_segment;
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
    if (!began_here && columns.column == 0) blocks.segments[columns.block] = memory.head_segment;
    if (awaits_head) {
      // The second launch reads every head.
      if (!began_here && columns.active) blocks.heads[slot] = open;
      return;
    }
    const State whole = merged(open, Memory::own_head(columns.groups));
    if (began_here) {
      write(memory.head_segment, whole);
    } else if (columns.active) {
      blocks.heads[slot] = whole;
    }
  }
};

/// Whether the kernel has the code to do all of a forward.
template <class Job>
inline constexpr bool may_finish_alone =
    std::is_same_v<typename Job::Items, BagItems> &&
    is_common_reduction<typename Job::Reducer, typename Job::Source>;

/// With `finishes`, the launch is cooperative and no second one follows.
template <class Job>
__global__ void __launch_bounds__(chunk_threads,
                                  blocks_that_fit(chunk_threads, Job::shape.resident_blocks))
    by_chunk_kernel(const __grid_constant__ ChunkJobs<Job> jobs, Overlap overlap, JoinPlan join,
                    bool finishes) {
  if (!jobs.fetch(overlap)) return;
  const Job& job = Job::own();
  LaneColumns<Job::columns> columns(job.grid, blockIdx.x - job.first_block);
  while (true) {
    ChunkWalker<Job>{job, columns}.walk();
    if (!Job::may_be_serial || !job.grid.is_serial || columns.slice + 1 == job.grid.slices()) break;
    columns.move_to(columns.slice + 1, job.grid);
    __syncthreads();
  }
  if constexpr (may_finish_alone<Job>) {
    if (finishes) finish_in_same_launch<Job>(join);
  }
}

/// Launches the kernels of this schedule. `lane_bits` is the largest of any job.
/// `finish_threads` is about how many threads the item stream's `finish` can use.
template <class Job>
void launch_jobs(CudaContext& context, const ChunkJobs<Job>& jobs, std::int64_t blocks,
                 int lane_bits, bool joins_whole_slices, std::int64_t finish_threads) {
  // One bag may cross all the blocks. Narrower lane groups share its carries out further, and the
  // extra warps cost little as long as all are resident at once.
  const int most_threads = context.tuning.finish_warps * warp_lanes;
  const bool spreads =
      std::is_same_v<typename Job::Items, BagItems> && blocks * join_threads <= most_threads;
  const int group_lanes = spreads ? (warp_lanes << lane_bits) / join_threads : join_lanes;
  const int join_bits = joins_whole_slices ? lane_bits : lane_bits_for(1 << lane_bits, group_lanes);
  const JoinPlan join{join_bits, lane_bits - join_bits};

  LaunchShape walk{context.overlap.blocks_for(blocks), chunk_threads,
                   ChunkWalker<Job>::Memory::bytes(lane_bits)};
  if constexpr (may_finish_alone<Job>) {
    static_assert(join_threads <= chunk_threads, "a block has the warps for its own join");
    const Lookups& bags = jobs.only.items.lookups;
    if (jobs.count == 0 && !context.overlap.is_allowed &&
        std::int64_t{bags.nnz} + bags.batch <= context.tuning.one_launch_items &&
        fits_at_once(context, by_chunk_kernel<Job>, walk)) {
      walk.start = Start::cooperative;
      context.has_filled_bad_bags = bags.may_fill_bad_bags;
    }
  }
  const bool finishes = walk.start == Start::cooperative;
  launch(context, by_chunk_kernel<Job>, walk, jobs, context.overlap, join, finishes);
  if (finishes) return;

  // A block works on one job, so several joins can share a block only if there is a single job.
  const int threads = jobs.count == 0 ? join_threads : warp_lanes << join.warp_bits;
  const std::int64_t all_threads = std::max(blocks * (warp_lanes << join.warp_bits),
                                            std::min<std::int64_t>(finish_threads, most_threads));
  launch(context, join_blocks_kernel<Job>, {ceil_div<std::int64_t>(all_threads, threads), threads},
         jobs, join);
}

template <int N, class Reducer, class Items, class Source, class Sink>
void launch_by_chunk(CudaContext& context, SlicedGrid grid, const Items& items,
                     const Source& source, const Sink& sink, std::int64_t finish_threads) {
  using Job = ChunkJob<N, Items, Source, Reducer, Sink>;
  grid.cut_row(source.width() / N);
  const Job job{items,
                source,
                decltype(Job::sink)(sink),
                grid,
                take_carries<typename Job::State>(context, grid, grid.pieces),
                0,
                nullptr};
  launch_jobs(context, ChunkJobs<Job>{job}, grid.all_blocks(), grid.lane_bits, false,
              finish_threads);
}

}  // namespace cuembed::detail::cuda

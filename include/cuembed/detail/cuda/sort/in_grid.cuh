// The sort's passes through global memory, for any count of pairs.
//
// In a pass each block posts where its digits would end, alone and added up over a team of blocks,
// and then scatters its stretch tile by tile. It orders its first tile while the other blocks'
// posts are on their way. A stretch of one tile is counted as it is ordered; a longer one is read
// twice.
#pragma once

#include "cuembed/detail/cuda/sort/tile.cuh"

namespace cuembed::detail::cuda {

template <class Phases>
class GridPass {
 public:
  __device__ GridPass(const SortScratch& scratch, int number, Digit digit)
      : scratch_(scratch), number_(number), digit_(digit) {}

  /// Passes use two sets of posts in turn, and each clears the next one's.
  __device__ static void clear_posts(const SortScratch& scratch, int pass) {
    if (threadIdx.x >= sort_digits) return;
    const Posts posts(scratch, pass);
    posts.own() = 0;
    if (blockIdx.x % sort_group_blocks == 0) posts.own_sum() = 0;
  }

  template <class Source>
  __device__ __forceinline__ void run(Phases& phases, const Stretch& stretch, const Source& source,
                                      Pairs to) const {
    const int lane_items = phases.plan().lane_items;
    const std::uint32_t tile_length = blockDim.x * lane_items;
    constexpr bool counts_first = !Phases::has_one_tile;
    if ((number_ == 0 ? phases.next_early() : phases.next()) && counts_first) {
      post(phases, count(stretch, source));
    }
    if (counts_first && !phases.next_early()) return;

    SortMemory& memory = SortMemory::get();
    const auto put = [&](std::uint32_t place, uint2 pair) {
      to.keys[place] = pair.x;
      to.values[place] = pair.y;
    };
    constexpr int sector_words = sector_bytes / sizeof(std::uint32_t);
    std::uint32_t destination = 0;
    int unwritten = 0;
    std::uint32_t start = stretch.begin;
    do {
      const Tile tile{start, static_cast<int>(min(stretch.end - start, tile_length)), lane_items};
      TileOrder<Phases::spans> order(tile, digit_, source);
      // The last tile leaves while this one's keys are on their way.
      if constexpr (counts_first) empty_tile<sector_words>(unwritten, digit_, put);
      order.rank();
      order.add_up(source);
      if (!counts_first) post(phases, memory.ends[threadIdx.x % sort_digits] + posted);
      order.place();
      phases.await_other_blocks();
      if (threadIdx.x < sort_digits) {
        if (start == stretch.begin) destination = first_destination();
        const std::uint32_t shift = destination - memory.start_of(threadIdx.x);
        memory.shifts[threadIdx.x] = shift;
        destination = shift + memory.ends[threadIdx.x];
      }
      __syncthreads();
      unwritten = tile.size;
      start += tile.size;
    } while (counts_first && start < stretch.end);
    empty_tile<sector_words>(unwritten, digit_, put);
  }

 private:
  /// Stretches of one tile have so few keys that a post can carry this mark above them. Then the
  /// marks tell when the posts are in, sooner than a barrier would.
  static constexpr std::uint32_t posted = 1U << 23;

  struct Posts {
    std::uint32_t* of_blocks;
    std::uint32_t* of_teams;

    __device__ Posts(const SortScratch& scratch, int pass)
        : of_blocks(scratch.histograms + pass % 2 * sort_histogram_words),
          of_teams(of_blocks + phase_max_blocks * sort_digits) {}

    __device__ std::uint32_t& own() const {
      return of_blocks[blockIdx.x * sort_digits + threadIdx.x];
    }
    __device__ std::uint32_t& own_sum() const {
      return of_teams[blockIdx.x / sort_group_blocks * sort_digits + threadIdx.x];
    }
  };

  /// Where the digit `threadIdx.x` would end in the ordered stretch.
  template <class Source>
  __device__ __forceinline__ std::uint32_t count(const Stretch& stretch,
                                                 const Source& source) const {
    std::uint32_t* const counts = SortMemory::get().shifts;
    if (threadIdx.x < sort_digits) counts[threadIdx.x] = 0;
    __syncthreads();
    for (auto start = stretch.begin; start < stretch.end;
         start += Phases::spans * Stretch::tile_length()) {
      LaneKeys keys[Phases::spans];
      source.read_keys(keys,
                       [&](int s) { return stretch.span(start + s * Stretch::tile_length()); });
      CUEMBED_UNROLL
      for (int s = 0; s < Phases::spans; ++s) {
        CUEMBED_UNROLL
        for (int j = 0; j < span_length; ++j) atomicAdd(&counts[digit_.of(keys[s][j])], 1U);
      }
    }
    __syncthreads();
    const std::uint32_t own = counts[threadIdx.x % sort_digits];
    // Keys past the end were counted with the last digit.
    return min(scan_block(own).before + own, stretch.end - stretch.begin);
  }

  __device__ __forceinline__ void post(Phases& phases, std::uint32_t end) const {
    phases.await_other_blocks();
    if (threadIdx.x < sort_digits) {
      const Posts posts(scratch_, number_);
      *static_cast<volatile std::uint32_t*>(&posts.own()) = end;
      atomicAdd(&posts.own_sum(), end);
    }
    clear_posts(scratch_, number_ + 1);
  }

  /// Where this block's first key with the digit `threadIdx.x` goes.
  __device__ __forceinline__ std::uint32_t first_destination() const {
    const Posts posts(scratch_, number_);
    while (true) {
      const int block = opaque(blockIdx.x);
      const int digit = opaque(threadIdx.x);
      const int team = block / sort_group_blocks;
      const int first = team * sort_group_blocks;
      const int mates = min(static_cast<int>(gridDim.x) - first, sort_group_blocks);
      const int teams = ceil_div<unsigned>(gridDim.x, sort_group_blocks);
      using Post = volatile std::uint32_t;
      const std::uint32_t before =
          keys_before<Post>(posts.of_blocks + first * sort_digits, mates, block - first, digit) +
          keys_before<Post>(posts.of_teams, teams, team, digit, team);
      if (!Phases::has_one_tile) return before;
      if (before / posted == (digit > 0 ? gridDim.x : block)) return before % posted;
    }
  }

  const SortScratch& scratch_;
  int number_;
  Digit digit_;
};

/// The two arrays that the passes alternate between: what `pass` reads, or the one before wrote.
__device__ inline Pairs pairs_before(int pass, Passes passes, const SortScratch& scratch,
                                     Pairs out) {
  return (passes.count - pass) % 2 == 1 ? Pairs{scratch.keys, scratch.values} : out;
}

template <int spans, bool one_tile, class Source>
__device__ __forceinline__ SortedKeys run_passes(GridPhases<spans, one_tile>& phases,
                                                 const Stretch& stretch, Passes passes,
                                                 const SortScratch& scratch, Pairs out,
                                                 const Source& first) {
  using Pass = GridPass<GridPhases<spans, one_tile>>;
  if (phases.next()) Pass::clear_posts(scratch, 0);
  for (int pass = 0; pass < passes.count; ++pass) {
    const Pairs from = pairs_before(pass, passes, scratch, out);
    const auto source =
        pass_source(pass, first,
                    pair_source([&](LaneSpan span) { return span.load(from.keys, ~0U); },
                                [&](LaneSpan span) { return span.load(from.values); }));
    Pass(scratch, pass, passes.digit(pass))
        .run(phases, stretch, source, pairs_before(pass + 1, passes, scratch, out));
  }
  return {out.keys + stretch.begin, 1, phases.next()};
}

}  // namespace cuembed::detail::cuda

// The sort's passes through global memory, for any count of pairs.
//
// In a pass, each block publishes the cumulative digit histogram of its range, and adds it to that
// of its group of blocks. So a block finds where its keys go by reading at most 16 block histograms
// and 16 group histograms. It sorts its first tile while it waits for those, and then scatters its
// range tile by tile. A range of one tile is counted as it is sorted; a longer one is read twice.
// Ranking one tile while writing another gained nothing on an H100.
#pragma once

#include "cuembed/detail/cuda/sort/tile.cuh"

namespace cuembed::detail::cuda {

template <class Phases>
class GridPass {
 public:
  __device__ GridPass(const SortScratch& scratch, int pass, Digit digit)
      : scratch_(scratch), pass_(pass), digit_(digit) {}

  /// The histograms are double-buffered, and each pass clears the buffer of the next.
  __device__ static void clear_histograms(const SortScratch& scratch, int pass) {
    if (threadIdx.x >= sort_digits) return;
    const Histograms histograms(scratch, pass);
    histograms.own() = 0;
    if (blockIdx.x % sort_group_blocks == 0) histograms.of_own_group() = 0;
  }

  template <class Source>
  __device__ __forceinline__ void run(Phases& phases, const BlockRange& range, const Source& source,
                                      Pairs to) const {
    const int lane_items = phases.plan().lane_items;
    const std::uint32_t tile_length = blockDim.x * lane_items;
    constexpr bool counts_first = !Phases::has_one_tile;
    if ((pass_ == 0 ? phases.next_without_wait() : phases.next()) && counts_first) {
      publish(phases, count(range, source));
    }
    if (counts_first && !phases.next_without_wait()) return;

    SortMemory& memory = SortMemory::get();
    const auto put = [&](std::uint32_t index, uint2 pair) {
      to.keys[index] = pair.x;
      to.values[index] = pair.y;
    };
    constexpr int sector_words = sector_bytes / sizeof(std::uint32_t);
    std::uint32_t destination = 0;
    int unwritten = 0;
    std::uint32_t start = range.begin;
    do {
      const Tile tile{start, static_cast<int>(min(range.end - start, tile_length)), lane_items};
      TileSort<Phases::spans> order(tile, digit_, source);
      // The previous tile is stored while this one's keys are being loaded.
      if constexpr (counts_first) store_tile<sector_words>(unwritten, digit_, put);
      order.rank();
      order.scan(source);
      if (!counts_first) publish(phases, memory.ends[threadIdx.x % sort_digits] + published_flag);
      order.scatter();
      phases.await_other_blocks();
      if (threadIdx.x < sort_digits) {
        if (start == range.begin) destination = first_destination();
        const std::uint32_t shift = destination - memory.start_of(threadIdx.x);
        memory.shifts[threadIdx.x] = shift;
        destination = shift + memory.ends[threadIdx.x];
      }
      __syncthreads();
      unwritten = tile.size;
      start += tile.size;
    } while (counts_first && start < range.end);
    store_tile<sector_words>(unwritten, digit_, put);
  }

 private:
  /// Ranges of one tile have so few keys that a histogram's counts leave room for this flag above
  /// them. A reader polls until the flags add up to the number of blocks that it needs, which is
  /// sooner than a grid barrier would end.
  static constexpr std::uint32_t published_flag = 1U << 23;

  struct Histograms {
    std::uint32_t* of_blocks;
    std::uint32_t* of_groups;

    __device__ Histograms(const SortScratch& scratch, int pass)
        : of_blocks(scratch.histograms + pass % 2 * sort_histogram_words),
          of_groups(of_blocks + phase_max_blocks * sort_digits) {}

    __device__ std::uint32_t& own() const {
      return of_blocks[blockIdx.x * sort_digits + threadIdx.x];
    }
    __device__ std::uint32_t& of_own_group() const {
      return of_groups[blockIdx.x / sort_group_blocks * sort_digits + threadIdx.x];
    }
  };

  /// Returns how many keys of the range have a digit of at most `threadIdx.x`.
  template <class Source>
  __device__ __forceinline__ std::uint32_t count(const BlockRange& range,
                                                 const Source& source) const {
    std::uint32_t* const counts = SortMemory::get().shifts;
    if (threadIdx.x < sort_digits) counts[threadIdx.x] = 0;
    __syncthreads();
    for (auto start = range.begin; start < range.end;
         start += Phases::spans * BlockRange::tile_length()) {
      LaneKeys keys[Phases::spans];
      source.read_keys(keys,
                       [&](int s) { return range.span(start + s * BlockRange::tile_length()); });
      CUEMBED_UNROLL
      for (int s = 0; s < Phases::spans; ++s) {
        CUEMBED_UNROLL
        for (int j = 0; j < span_length; ++j) atomicAdd(&counts[digit_.of(keys[s][j])], 1U);
      }
    }
    __syncthreads();
    const std::uint32_t own = counts[threadIdx.x % sort_digits];
    // Keys past the end were counted with the last digit.
    return min(scan_block(own).before + own, range.end - range.begin);
  }

  __device__ __forceinline__ void publish(Phases& phases, std::uint32_t end) const {
    phases.await_other_blocks();
    if (threadIdx.x < sort_digits) {
      const Histograms histograms(scratch_, pass_);
      *static_cast<volatile std::uint32_t*>(&histograms.own()) = end;
      atomicAdd(&histograms.of_own_group(), end);
    }
    clear_histograms(scratch_, pass_ + 1);
  }

  /// Where this block's first key with the digit `threadIdx.x` goes.
  __device__ __forceinline__ std::uint32_t first_destination() const {
    const Histograms histograms(scratch_, pass_);
    while (true) {
      const int block = opaque(blockIdx.x);
      const int digit = opaque(threadIdx.x);
      const int group = block / sort_group_blocks;
      const int first = group * sort_group_blocks;
      const int group_blocks = min(static_cast<int>(gridDim.x) - first, sort_group_blocks);
      const int groups = ceil_div<unsigned>(gridDim.x, sort_group_blocks);
      using Count = volatile std::uint32_t;
      const std::uint32_t before =
          keys_before<Count>(histograms.of_blocks + first * sort_digits, group_blocks,
                             block - first, digit) +
          keys_before<Count>(histograms.of_groups, groups, group, digit, group);
      if (!Phases::has_one_tile) return before;
      if (before / published_flag == (digit > 0 ? gridDim.x : block))
        return before % published_flag;
    }
  }

  const SortScratch& scratch_;
  int pass_;
  Digit digit_;
};

/// The passes alternate between `scratch` and `out`, and end in `out`. Returns the one that `pass`
/// reads.
__device__ inline Pairs pairs_before(int pass, Passes passes, const SortScratch& scratch,
                                     Pairs out) {
  return (passes.count - pass) % 2 == 1 ? Pairs{scratch.keys, scratch.values} : out;
}

template <int spans, bool one_tile, class Source>
__device__ __forceinline__ SortedKeys run_passes(GridPhases<spans, one_tile>& phases,
                                                 const BlockRange& range, Passes passes,
                                                 const SortScratch& scratch, Pairs out,
                                                 const Source& first) {
  using Pass = GridPass<GridPhases<spans, one_tile>>;
  if (phases.next()) Pass::clear_histograms(scratch, 0);
  for (int pass = 0; pass < passes.count; ++pass) {
    const Pairs from = pairs_before(pass, passes, scratch, out);
    const auto source =
        pass_source(pass, first,
                    pair_source([&](LaneSpan span) { return span.load(from.keys, ~0U); },
                                [&](LaneSpan span) { return span.load(from.values); }));
    Pass(scratch, pass, passes.digit(pass))
        .run(phases, range, source, pairs_before(pass + 1, passes, scratch, out));
  }
  return {out.keys + range.begin, 1, phases.next()};
}

}  // namespace cuembed::detail::cuda

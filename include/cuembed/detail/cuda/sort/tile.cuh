// The block-level step of a radix pass. It sorts a tile of pairs by one digit in shared memory, so
// that pairs with equal digits are stored together.
#pragma once

#include "cuembed/detail/cuda/scratch/engines.hpp"
#include "cuembed/detail/cuda/sort/pairs.cuh"
#include "cuembed/detail/cuda/sort/phases.cuh"

namespace cuembed::detail::cuda {

static_assert(sort_digits <= phase_min_threads, "each digit has a thread of its own");

/// Consecutive positions, of which each warp takes `32 * lane_items`.
struct Tile {
  std::uint32_t start;
  int size;
  int lane_items;

  __device__ LaneSpan span(int number) const {
    const int warp_first = warp_id() * lane_items * warp_lanes;
    const int own = warp_first + number * warp_span + lane_id();
    return {start + own, min(warp_first + lane_items * warp_lanes, size) - own};
  }
};

/// The start of a block's dynamic shared memory. After it come each warp's digit counts, and then
/// the sorted tile.
struct alignas(16) SortMemory {
  /// The tile's cumulative histogram: where each digit's keys end in the sorted tile.
  std::uint16_t ends[sort_digits];
  /// For each digit, what to add to an index in the sorted tile to get the index in the output.
  std::uint32_t shifts[sort_digits];
  std::uint32_t warp_totals[sort_digits / 2 / warp_lanes];

  static std::size_t bytes(int threads, int lane_items) {
    return sizeof(SortMemory) + threads / warp_lanes * sort_digits * sizeof(std::uint16_t) +
           threads * lane_items * sizeof(uint2);
  }

  __device__ static SortMemory& get() {
    extern __shared__ uint4 sort_shared[];
    return *reinterpret_cast<SortMemory*>(sort_shared);
  }
  __device__ std::uint16_t* counts(int warp) {
    return reinterpret_cast<std::uint16_t*>(this + 1) + warp * sort_digits;
  }
  __device__ uint2* tile() { return reinterpret_cast<uint2*>(counts(blockDim.x / warp_lanes)); }
  __device__ std::uint32_t start_of(unsigned digit) const {
    return digit > 0 ? ends[digit - 1] : 0;
  }
};

/// Returns the mask of the lanes whose digit equals this lane's, by a ballot for each bit. Ballots
/// are inverted as `x * -1 + -1`, with a `minus_one` that the compiler cannot see through: the
/// logic and vote units bound the sort, while the multiplier is idle.
__device__ __forceinline__ unsigned match_digit(std::uint32_t digit, int minus_one) {
  // The digit is tested in two halves, because the compiler moves all the tested bits of a word
  // into predicates at once, and fails if it runs out of them.
  constexpr int half_bits = sort_digit_bits / 2;
  const std::uint32_t halves[2] = {digit, __umulhi(digit, minus_one * -(1 << (32 - half_bits)))};
  unsigned agree[sort_digit_bits];
  CUEMBED_UNROLL
  for (int bit = 0; bit < sort_digit_bits; ++bit) {
    // This is assembly because from C++ the test, the ballot and the inversion do not share one
    // predicate. nvcc 12.0 refuses "=&r", and PTX gives the output a register of its own anyway.
    asm volatile(
        "{ .reg .pred is_set; and.b32 %0, %1, %2; setp.ne.u32 is_set, %0, 0;"
        "  vote.sync.ballot.b32 %0, is_set, 0xffffffff; @!is_set mad.lo.s32 %0, %0, %3, %3; }"
        : "=r"(agree[bit])
        : "r"(halves[bit / half_bits]), "r"(1U << bit % half_bits), "r"(minus_one));
  }
  unsigned same = agree[0] & agree[1];
  CUEMBED_UNROLL
  for (int bit = 2; bit < sort_digit_bits; bit += 2) {
    asm("lop3.b32 %0, %0, %1, %2, 0x80;" : "+r"(same) : "r"(agree[bit]), "r"(agree[bit + 1]));
  }
  return same;
}

/// Sorts a tile by one digit. The constructor loads a lane's keys, and the whole block then calls
/// `rank`, `scan` and `scatter`, in this order.
template <int spans>
class TileSort {
 public:
  template <class Source>
  __device__ __forceinline__ TileSort(const Tile& tile, Digit digit, const Source& source)
      : tile_(tile), digit_(digit), lane_items_(0) {
    if (__any_sync(all_lanes, tile.span(0).has(0))) lane_items_ = tile.lane_items;
    source.read_keys(keys_, [&](int s) { return tile_.span(s); });
  }

  /// Ranks each key among its warp's keys with the same digit. It needs no other warp.
  __device__ __forceinline__ void rank() {
    std::uint16_t* const counts = SortMemory::get().counts(warp_id());
    __syncwarp();
    store(counts + lane_id() * (sort_digits / warp_lanes),
          vec<std::uint16_t, sort_digits / warp_lanes>{});
    const int minus_one = opaque(-static_cast<int>(blockDim.y));
    const auto rank_two = [&](int first) {
      std::uint32_t ranks[2];
      CUEMBED_UNROLL
      for (int i = 0; i < 2; ++i) {
        const std::uint32_t own = digit_.of(keys_[0][first + i]);
        const unsigned same = match_digit(own, minus_one);
        __syncwarp();
        ranks[i] = counts[own] + __popc(same & lanes_below());
        __syncwarp();
        if ((same & lanes_above()) == 0) counts[own] = static_cast<std::uint16_t>(ranks[i] + 1);
      }
      ranks_[0][first / 2] = opaque(ranks[0] + ranks[1] * 0x10000);
    };
    for_each_rotated<spans>([&](int s) { for_each_two(s, rank_two); }, keys_, ranks_);
  }

  /// Scans the warps' digit counts into where each warp's keys start, and fills in
  /// `SortMemory::ends`. The values are loaded during this step, and not earlier, to spare
  /// registers.
  template <class Source>
  __device__ __forceinline__ void scan(const Source& source) {
    source.read_values(values_, [&](int s) { return tile_.span(s); });
    // A thread takes two digits, as the halves of a word.
    constexpr int words = sort_digits / 2;
    SortMemory& memory = SortMemory::get();
    auto* const counts = reinterpret_cast<std::uint32_t*>(memory.counts(0)) + threadIdx.x;
    const bool adds = __any_sync(all_lanes, threadIdx.x < words);
    const int warps = static_cast<int>(blockDim.x / warp_lanes);
    constexpr int most_warps = phase_max_threads / warp_lanes;
    vec<std::uint32_t, most_warps> of_warps{};
    std::uint32_t totals = 0;
    std::uint32_t end = 0;
    __syncthreads();
    if (adds) {
      CUEMBED_UNROLL
      for (int warp = 0; warp < most_warps; ++warp) {
        if (warp < warps) of_warps[warp] = counts[warp * words];
      }
      totals = sum(of_warps);
      end = scan_lanes((totals & 0xffff) + (totals >> 16));
      if (lane_id() == warp_lanes - 1) memory.warp_totals[warp_id()] = end;
    }
    __syncthreads();
    if (adds) {
      const auto before = load<words / warp_lanes>(memory.warp_totals);
      CUEMBED_UNROLL
      for (int warp = 0; warp < words / warp_lanes; ++warp) {
        if (warp < warp_id()) end += before[warp];
      }
      const std::uint32_t middle = end - (totals >> 16);
      const auto size = static_cast<std::uint32_t>(tile_.size);
      reinterpret_cast<std::uint32_t*>(memory.ends)[threadIdx.x] =
          min(middle, size) + (min(end, size) << 16);
      std::uint32_t next = (middle + (end << 16)) - totals;
      CUEMBED_UNROLL
      for (int warp = 0; warp < most_warps; ++warp) {
        if (warp < warps) counts[warp * words] = next;
        next += of_warps[warp];
      }
    }
    __syncthreads();
  }

  /// Writes the pairs to the sorted tile, which is complete after the block's next barrier.
  __device__ __forceinline__ void scatter() const {
    SortMemory& memory = SortMemory::get();
    const std::uint16_t* const starts = memory.counts(warp_id());
    CUEMBED_UNROLL
    for (int s = 0; s < spans; ++s) {
      for_each_two(s, [&](int j) {
        const std::uint32_t ranks = ranks_[s][j / 2];
        const std::uint32_t indices[2] = {
            starts[digit_.of(opaque(keys_[s][j]))] + (ranks & 0xffff),
            starts[digit_.of(opaque(keys_[s][j + 1]))] + (ranks >> 16)};
        CUEMBED_UNROLL
        for (int i = 0; i < 2; ++i)
          memory.tile()[indices[i]] = {keys_[s][j + i], values_[s][j + i]};
      });
    }
  }

 private:
  template <class F>
  __device__ __forceinline__ void for_each_two(int span, const F& f) const {
    CUEMBED_UNROLL
    for (int first = 0; first < span_length; first += 2) {
      if (span * span_length + first >= lane_items_) break;
      f(first);
    }
  }

  Tile tile_;
  Digit digit_;
  int lane_items_;
  LaneKeys keys_[spans];
  LaneKeys values_[spans];
  /// Two 16-bit ranks share a word, to spare registers.
  vec<std::uint32_t, span_length / 2> ranks_[spans] = {};
};

/// Calls `put(destination, pair)` for each pair of the sorted tile. The L2 cache is far slower at
/// writing less than a sector, so each aligned group of `group` destinations is written by one warp
/// at once. For that, the 32 pairs that a warp reads overlap the next warp's by `group - 1`.
template <int group, class Put>
__device__ __forceinline__ void store_tile(int size, Digit digit, const Put& put) {
  constexpr int in_flight = 4;
  constexpr int owned = warp_lanes - (group - 1);
  SortMemory& memory = SortMemory::get();
  const int step = static_cast<int>(blockDim.x / warp_lanes) * owned;
#pragma unroll 1
  for (int first = warp_id() * owned + lane_id() - (group - 1); first < size && size > 0;
       first += in_flight * step) {
    uint2 pairs[in_flight];
    std::uint32_t destinations[in_flight];
    CUEMBED_UNROLL
    for (int i = 0; i < in_flight; ++i) {
      // Indices outside the tile repeat its last pair, which keeps the reads free of branches.
      const unsigned index = min(first + i * step, size - 1U);
      pairs[i] = memory.tile()[index];
      destinations[i] = memory.shifts[digit.of(pairs[i].x)] + index;
    }
    CUEMBED_UNROLL
    for (int i = 0; i < in_flight; ++i) {
      const unsigned group_lane = lane_id() - destinations[i] % group;
      if (static_cast<unsigned>(first + i * step) < size && group_lane < owned)
        put(destinations[i], pairs[i]);
    }
  }
}

/// Counts the keys that sort before a block's first key with `digit`, from `rows` cumulative
/// histograms in `ends`: all keys with lower digits and, in the first `earlier` histograms, those
/// with the same digit. Histogram `left_out` is skipped.
template <class Count>
__device__ __forceinline__ std::uint32_t keys_before(const Count* ends, int rows, int earlier,
                                                     int digit, int left_out = -1) {
  const unsigned counted = ((1U << (digit > 0 ? rows : earlier)) - 1U) & ~(1U << (left_out & 31));
  vec<std::uint32_t, sort_group_blocks> counts{};
  CUEMBED_UNROLL
  for (int row = 0; row < sort_group_blocks; ++row) {
    const Count* const end = ends + digit - (row < earlier ? 0 : 1);
    if (((counted >> row) & 1U) != 0) counts[row] = end[row * sort_digits];
  }
  return sum(counts);
}

}  // namespace cuembed::detail::cuda

// A stable radix sort of 32-bit pairs, on only the bits needed.
//
// A pass has two phases. Blocks count the digits of their stretch; then they scatter it tile by
// tile, ordered in shared memory so that equal digits leave together. A block orders its first tile
// while the other blocks' counts are on their way.
#pragma once

#include "cuembed/cuda/phases.cuh"
#include "cuembed/cuda/scratch.hpp"

namespace cuembed::detail::cuda {

inline constexpr int sort_digits = 1 << sort_digit_bits;
static_assert(sort_digits <= phase_min_threads, "each digit has a thread of its own");

using LaneKeys = SpanOf<std::uint32_t>;

struct Pairs {
  std::uint32_t* keys;
  std::uint32_t* values;
};

struct LanePairs {
  LaneKeys keys;
  LaneKeys values;
};

/// A block's shared memory. After it come each warp's digit counts, and then the ordered tile.
struct alignas(16) SortMemory {
  std::uint32_t counts[sort_digits];
  std::uint32_t earlier_counts[sort_digits];
  /// From a place in the ordered tile to the output.
  std::uint32_t shifts[sort_digits];

  static std::size_t bytes(int threads) {
    return sizeof(SortMemory) + threads / warp_lanes * sort_digits * sizeof(std::uint16_t) +
           threads * span_length * sizeof(uint2);
  }

  __device__ static SortMemory& get() {
    extern __shared__ uint4 sort_shared[];
    return *reinterpret_cast<SortMemory*>(sort_shared);
  }
  __device__ std::uint16_t* ranks(int warp) {
    return reinterpret_cast<std::uint16_t*>(this + 1) + warp * sort_digits;
  }
  __device__ uint2* tile() { return reinterpret_cast<uint2*>(ranks(blockDim.x / warp_lanes)); }
};

struct Digit {
  int shift;
  int bits;  // at least 2, so that a block's counts are whole 16-byte words

  __device__ int count() const { return 1 << bits; }
  __device__ std::uint32_t of(std::uint32_t key) const { return (key >> shift) & (count() - 1U); }
};

CUEMBED_HD constexpr int sort_passes(int key_bits) {
  return key_bits > 0 ? ceil_div(key_bits, sort_digit_bits) : 1;
}

template <class ReadKeys>
__device__ __forceinline__ void count_digits(const Stretch& stretch, Digit digit,
                                             std::uint32_t* block_counts,
                                             const ReadKeys& read_keys) {
  std::uint32_t* const counts = SortMemory::get().counts;
  if (threadIdx.x < sort_digits) counts[threadIdx.x] = 0;
  __syncthreads();
  stretch.for_each_span([&](LaneSpan span) {
    const LaneKeys keys = read_keys(span);
    CUEMBED_UNROLL
    for (int j = 0; j < span_length; ++j) {
      if (span.has(j)) atomicAdd(&counts[digit.of(keys[j])], 1U);
    }
  });
  __syncthreads();
  if (threadIdx.x < digit.count()) {
    block_counts[(blockIdx.x << digit.bits) + threadIdx.x] = counts[threadIdx.x];
  }
}

/// Where this block's first key with the digit `threadIdx.x` goes, from every block's counts.
__device__ __forceinline__ std::uint32_t first_destination(const std::uint32_t* block_counts,
                                                           Digit digit) {
  using Four = vec<std::uint32_t, 4>;
  constexpr int in_flight = 6;
  SortMemory& memory = SortMemory::get();
  if (threadIdx.x < sort_digits) {
    memory.counts[threadIdx.x] = memory.earlier_counts[threadIdx.x] = 0;
  }
  const int row_bits = digit.bits - 2;
  const unsigned readers = blockDim.x >> row_bits;
  const unsigned reader = threadIdx.x >> row_bits;
  const unsigned word = threadIdx.x & ((1U << row_bits) - 1U);
  const bool reads = reader < min(readers, gridDim.x);
  Four all{};
  Four earlier{};
  for (unsigned first = reader; reads && first < gridDim.x; first += in_flight * readers) {
    Four counts[in_flight] = {};
    CUEMBED_UNROLL
    for (int i = 0; i < in_flight; ++i) {
      const unsigned block = first + i * readers;
      if (block < gridDim.x) counts[i] = load<4>(block_counts + ((block << row_bits) + word) * 4);
    }
    CUEMBED_UNROLL
    for (int i = 0; i < in_flight; ++i) {
      all = all + counts[i];
      if (first + i * readers < blockIdx.x) earlier = earlier + counts[i];
    }
  }
  // Digit d is summed in this slot, so that neighbouring threads use different banks.
  const auto slot = [](unsigned d) { return d % 4 * (sort_digits / 4) + d / 4; };
  __syncthreads();
  CUEMBED_UNROLL
  for (int i = 0; i < 4; ++i) {
    if (!reads) break;
    atomicAdd(&memory.counts[slot(word * 4 + i)], all[i]);
    atomicAdd(&memory.earlier_counts[slot(word * 4 + i)], earlier[i]);
  }
  __syncthreads();
  const unsigned own = slot(threadIdx.x % sort_digits);
  return scan_block(memory.counts[own]).before + memory.earlier_counts[own];
}

/// The lanes whose digit equals this lane's.
__device__ __forceinline__ unsigned lanes_with_same(std::uint32_t digit) {
  unsigned same = all_lanes;
  CUEMBED_UNROLL
  for (int bit = 0; bit < sort_digit_bits; ++bit) {
    // In C++ the test, the vote and the flip do not share one predicate.
    unsigned agree = 0;
    asm volatile(
        "{ .reg .pred is_set; and.b32 %0, %1, %2; setp.ne.u32 is_set, %0, 0;"
        "  vote.sync.ballot.b32 %0, is_set, 0xffffffff; @!is_set not.b32 %0, %0; }"
        : "=r"(agree)
        : "r"(digit), "r"(1U << bit));
    same &= agree;
  }
  return same;
}

/// Each key's rank among its warp's keys with the same digit. Leaves the warp's counts in `ranks`.
__device__ __forceinline__ LaneKeys rank_in_warp(const LaneKeys& keys, Digit digit) {
  std::uint16_t* const counts = SortMemory::get().ranks(warp_id());
  store(counts + lane_id() * (sort_digits / warp_lanes),
        vec<std::uint16_t, sort_digits / warp_lanes>{});
  LaneKeys ranks;
  CUEMBED_UNROLL
  for (int j = 0; j < span_length; ++j) {
    const std::uint32_t own = digit.of(keys[j]);
    const unsigned same = lanes_with_same(own);
    __syncwarp();
    ranks[j] = counts[own] + __popc(same & lanes_below());
    __syncwarp();
    if ((same >> lane_id()) == 1) counts[own] = static_cast<std::uint16_t>(ranks[j] + 1);
  }
  return ranks;
}

/// Where the keys with the digit `threadIdx.x` lie in the ordered tile.
struct DigitPlace {
  std::uint32_t start;
  std::uint32_t count;
};

/// Orders a tile of `size` pairs by digit, in shared memory. Keys past its end are all ones.
__device__ __forceinline__ DigitPlace order_tile(const LanePairs& pairs, int size, Digit digit) {
  SortMemory& memory = SortMemory::get();
  const int warps = ceil_div(size, warp_span);
  const bool has_keys = __any_sync(all_lanes, warp_id() < warps);
  LaneKeys ranks{};
  if (has_keys) ranks = rank_in_warp(pairs.keys, digit);
  __syncthreads();

  const int digit_warps = threadIdx.x < digit.count() ? warps : 0;
  DigitPlace place{};
#pragma unroll 8
  for (int warp = 0; warp < digit_warps; ++warp) place.count += memory.ranks(warp)[threadIdx.x];
  place.start = scan_block(place.count).before;
  std::uint32_t next = place.start;
#pragma unroll 8
  for (int warp = 0; warp < digit_warps; ++warp) {
    const std::uint32_t count = memory.ranks(warp)[threadIdx.x];
    memory.ranks(warp)[threadIdx.x] = static_cast<std::uint16_t>(next);
    next += count;
  }
  __syncthreads();

  if (!has_keys) return place;
  CUEMBED_UNROLL
  for (int j = 0; j < span_length; ++j)
    ranks[j] += memory.ranks(warp_id())[digit.of(pairs.keys[j])];
  CUEMBED_UNROLL
  for (int j = 0; j < span_length; ++j) memory.tile()[ranks[j]] = {pairs.keys[j], pairs.values[j]};
  return place;
}

__device__ __forceinline__ void write_tile(int size, Digit digit, Pairs to) {
  constexpr int in_flight = 4;
  SortMemory& memory = SortMemory::get();
  for (int first = threadIdx.x; first < size; first += in_flight * blockDim.x) {
    uint2 pairs[in_flight];
    std::uint32_t places[in_flight];
    CUEMBED_UNROLL
    for (int i = 0; i < in_flight; ++i) {
      // Places past the end repeat the last one, which keeps this free of branches.
      const int place = min(first + i * static_cast<int>(blockDim.x), size - 1);
      pairs[i] = memory.tile()[place];
      places[i] = memory.shifts[digit.of(pairs[i].x)] + place;
    }
    CUEMBED_UNROLL
    for (int i = 0; i < in_flight; ++i) {
      if (first + i * static_cast<int>(blockDim.x) >= size) break;
      to.keys[places[i]] = pairs[i].x;
      to.values[places[i]] = pairs[i].y;
    }
  }
}

__device__ __forceinline__ void scatter_pairs(Phases& phases, const Stretch& stretch, Digit digit,
                                              const std::uint32_t* block_counts, Pairs from,
                                              Pairs to) {
  const auto read = [&](std::uint32_t start) {
    const LaneSpan span = stretch.span(start);
    return LanePairs{span.load(from.keys, ~0U), span.load(from.values)};
  };
  LanePairs pairs = read(stretch.begin);
  std::uint32_t destination = 0;
  std::uint32_t start = stretch.begin;
  do {
    const auto size = static_cast<int>(min(stretch.end - start, Stretch::tile_length()));
    const DigitPlace place = order_tile(pairs, size, digit);
    if (start == stretch.begin) {
      phases.await_other_blocks();
      destination = first_destination(block_counts, digit);
    }
    start += Stretch::tile_length();
    if (start < stretch.end) pairs = read(start);
    if (threadIdx.x < sort_digits)
      SortMemory::get().shifts[threadIdx.x] = destination - place.start;
    destination += place.count;
    __syncthreads();
    write_tile(size, digit, to);
  } while (start < stretch.end);
}

/// Sorts the pairs that `make_pairs(span)` gives into `out`, in `2 * sort_passes(key_bits)` phases.
/// Keys may differ only in their low `key_bits`.
template <class MakePairs>
__device__ __forceinline__ void sort_pairs(Phases& phases, const Stretch& stretch, int key_bits,
                                           const SortScratch& scratch, Pairs out,
                                           const MakePairs& make_pairs) {
  const Pairs spare{scratch.keys, scratch.values};
  const int passes = sort_passes(key_bits);
  const int bits = max(ceil_div(key_bits, passes), 2);
  for (int pass = 0; pass < passes; ++pass) {
    const Digit digit{pass * bits, bits};
    const bool lands_in_out = (passes - pass) % 2 == 1;
    const Pairs from = lands_in_out ? spare : out;
    if (phases.next()) {
      count_digits(stretch, digit, scratch.digit_counts, [&](LaneSpan span) {
        if (pass > 0) return span.load(from.keys);
        const LanePairs pairs = make_pairs(span);
        span.store(from.keys, pairs.keys);
        span.store(from.values, pairs.values);
        return pairs.keys;
      });
    }
    if (phases.next_early()) {
      scatter_pairs(phases, stretch, digit, scratch.digit_counts, from, lands_in_out ? out : spare);
    }
  }
}

/// What the jobs that call `sort_pairs` share.
struct SortJob {
  static std::size_t shared_bytes(int threads) { return SortMemory::bytes(threads); }
};

}  // namespace cuembed::detail::cuda

// One block finds the largest of many distinct ranks.
//
// A list of ranks has a `size`, and `load(i)` gives a value that `rank(value, i)` completes. Values
// are ordered as their ranks are, the earlier first among equals, and 0 stands for `no_rank`. The
// loops compare only values, since 64-bit arithmetic on each key would set their pace.
#pragma once

#include <cstdint>

#include "cuembed/detail/cuda/runtime/warp.cuh"
#include "cuembed/detail/tables/search/ranks.hpp"

namespace cuembed::detail::cuda {

template <int loads>
struct RankArray {
  static constexpr int in_flight = loads;

  const Rank* ranks;
  std::uint32_t size;

  __device__ Rank load(std::uint32_t i) const { return ranks[i]; }
  __device__ static Rank least_reaching(Rank bound) { return bound; }
  __device__ static Rank rank(Rank value, std::uint32_t /*i*/) { return value; }
};

/// Calls `f(value, i)` for every `step`th i from `first` on, and for some zeros past the end.
template <int in_flight, class List, class F>
__device__ __forceinline__ void visit_values(const List& list, std::uint32_t first,
                                             std::uint32_t step, const F& f) {
#pragma unroll 1
  for (; first < list.size; first += in_flight * step) {
    decltype(list.load(0)) values[in_flight] = {};
    CUEMBED_UNROLL
    for (int u = 0; u < in_flight; ++u) {
      if (first + u * step < list.size) values[u] = list.load(first + u * step);
    }
    CUEMBED_UNROLL
    for (int u = 0; u < in_flight; ++u) f(values[u], first + u * step);
  }
}

/// The block calls `f` with the list's ranks that reach `bound`, which is above `no_rank`.
template <int in_flight, class List, class F>
__device__ __forceinline__ void visit_ranks(const List& list, Rank bound, const F& f) {
  const auto least = list.least_reaching(bound);
  visit_values<in_flight>(list, threadIdx.x, blockDim.x, [&](auto value, std::uint32_t i) {
    if (value < least) return;
    const Rank rank = list.rank(value, i);
    if (rank >= bound) f(rank);
  });
}

CUEMBED_HD int power_of_two_from(int least) { return least <= 1 ? 1 : 1 << bit_width(least - 1); }

__device__ inline std::uint32_t max_of_lanes(std::uint32_t value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  return __reduce_max_sync(all_lanes, value);
#else
  for (int distance = 1; distance < warp_lanes; distance *= 2) {
    value = max(value, __shfl_xor_sync(all_lanes, value, distance));
  }
  return value;
#endif
}

/// All of a block's threads make each call together. They are a power of two, and 256 or more.
class BlockSelect {
  static constexpr int digit_bits = 8;
  static constexpr int bins = 1 << digit_bits;
  static constexpr int lane_bins = bins / warp_lanes;
  /// Up to this many ranks are sorted by counting.
  static constexpr int few = 256;

  /// The bin of a histogram in which the ranks from the top come to k, and those in and above it.
  struct Crossing {
    std::uint32_t bin;
    std::uint32_t above;
    std::uint32_t reaching;
  };

 public:
  struct Counters {
    alignas(16) std::uint32_t histogram[bins];
    /// For each warp, the largest key that it has met, and the complement of the smallest.
    ScoreKey extremes[2][warp_lanes];
    Crossing crossing;
    std::uint32_t collected;
  };

  /// The ranks that shared memory must hold to select `k`.
  CUEMBED_HD static int capacity(int k) { return larger(power_of_two_from(k) * 5 / 2, 2048); }
  /// The most ranks that are sorted, in place of being cut down to k first.
  __device__ static int most_to_sort(int k) { return max(power_of_two_from(k), few); }

  __device__ BlockSelect(Counters& counters, Rank* ranks, int k)
      : counters_(counters), ranks_(ranks), k_(k), capacity_(capacity(k)) {
    if (threadIdx.x < bins) counters_.histogram[threadIdx.x] = 0;
  }

  /// Collects the ranks of both lists that reach a bound, which is `floor` or more. They are at
  /// most `most`, in no order, and the best `k` are among them.
  template <class List>
  __device__ __forceinline__ void select(const List& list, RankArray<1> more, Rank floor,
                                         int most) {
    bound_ = max(floor, no_rank + 1);
    if (list.size + more.size > capacity_) bound_ = max(bound_, estimate_bound(list));
#pragma unroll 1
    while (true) {
      collect([&](const auto& f) {
        visit_ranks<List::in_flight>(list, bound_, f);
        visit_ranks<1>(more, bound_, f);
      });
      if (count_ <= capacity_) break;
      // The best ranks repeat with the period of the estimate. This search takes up to 8 passes.
      bound_ = find_bound(bound_, UINT64_MAX, capacity_, [&](Rank least, const auto& f) {
        visit_ranks<4>(list, least, f);
        visit_ranks<1>(more, least, f);
      });
    }
    if (count_ <= most) return;
    bound_ = max(bound_, bound_in_shared(count_, min(most, close_to_k())));
    compact();
  }

  /// Into falling order.
  __device__ __forceinline__ void sort() {
    count_ <= few ? sort_by_counting() : sort_bitonic();
    __syncthreads();
  }

  __device__ int count() const { return count_; }
  __device__ Rank bound() const { return bound_; }
  __device__ Rank operator[](std::int64_t i) const { return i < count_ ? ranks_[i] : no_rank; }

 private:
  __device__ int close_to_k() const { return k_ + k_ / 16 + 4; }

  /// Deals the list out into at least 2k hands. Their k best maxima are k ranks of the list, and
  /// few others are above those, whether the list is random, sorted or constant.
  template <class List>
  __device__ __forceinline__ Rank estimate_bound(const List& list) {
    const int hands = round_up<int>(2 * k_, blockDim.x);
#pragma unroll 1
    for (int hand = threadIdx.x; hand < hands; hand += blockDim.x) {
      decltype(list.load(0)) best = 0;
      std::uint32_t at = 0;
      visit_values<List::in_flight>(list, hand, hands, [&](auto value, std::uint32_t i) {
        at = value > best ? i : at;
        best = max(best, value);
      });
      ranks_[hand] = list.rank(best, at);
    }
    return bound_in_shared(hands, close_to_k());
  }

  /// `find_bound` among the first ranks of shared memory. Starting from the range of their keys, it
  /// mostly needs one pass.
  __device__ __forceinline__ Rank bound_in_shared(std::uint32_t size, int most) {
    const auto visit = [&](Rank least, const auto& f) {
      visit_ranks<1>(RankArray<1>{ranks_, size}, least, f);
    };
    ScoreKey high = 0;
    ScoreKey low_complement = 0;
    visit(no_rank + 1, [&](Rank rank) {
      high = max(high, key_in(rank));
      low_complement = max(low_complement, ~key_in(rank));
    });
    high = max_of_lanes(high);
    low_complement = max_of_lanes(low_complement);
    if (lane_id() < 2)
      counters_.extremes[lane_id()][warp_id()] = lane_id() == 0 ? high : low_complement;
    __syncthreads();
    const int warp = lane_id() & (blockDim.x / warp_lanes - 1);
    high = max_of_lanes(counters_.extremes[0][warp]);
    const ScoreKey low = ~max_of_lanes(counters_.extremes[1][warp]);
    return find_bound(Rank{low} << 32, Rank{high} << 32 | UINT32_MAX, most, visit);
  }

  /// A radix select among ranks from `low` to `high`. Returns a bound that from `k` to `most` of
  /// them reach, or the least of all bounds if they are fewer than k.
  template <class Visit>
  __device__ __forceinline__ Rank find_bound(Rank low, Rank high, std::uint32_t most,
                                             const Visit& visit) {
    std::uint32_t above = 0;
#pragma unroll 1
    for (int bits = bit_width(high - low);;) {
      const int shift = max(bits - digit_bits, 0);
      visit(low, [&](Rank rank) {
        const Rank bin = (rank - low) >> shift;
        if (bin >> (bits - shift) == 0) atomicAdd(counters_.histogram + bin, 1U);
      });
      __syncthreads();
      if (warp_id() == 0) find_crossing(above);
      __syncthreads();
      const Crossing crossing = counters_.crossing;
      if (crossing.reaching < k_) return no_rank + 1;
      low += Rank{crossing.bin} << shift;
      if (crossing.reaching <= most) return low;
      above = crossing.above;
      bits = shift;
    }
  }

  /// A warp searches the histogram from its top, and clears it.
  __device__ __forceinline__ void find_crossing(std::uint32_t above) {
    const std::uint32_t lowest = bins - (lane_id() + 1) * lane_bins;
    const auto counts = load<lane_bins>(counters_.histogram + lowest);
    store(counters_.histogram + lowest, vec<std::uint32_t, lane_bins>{});
    std::uint32_t reaching = above + scan_lanes(sum(counts));
    if (lane_id() == warp_lanes - 1 && reaching < k_) counters_.crossing = {0, 0, reaching};
    CUEMBED_UNROLL
    for (int i = 0; i < lane_bins; ++i) {
      const std::uint32_t higher = reaching - counts[i];
      if (reaching >= k_ && higher < k_) counters_.crossing = {lowest + i, higher, reaching};
      reaching = higher;
    }
  }

  template <class Visit>
  __device__ __forceinline__ void collect(const Visit& visit) {
    if (threadIdx.x == 0) counters_.collected = 0;
    __syncthreads();
    visit([&](Rank rank) {
      const std::uint32_t place = atomicAdd(&counters_.collected, 1U);
      if (place < capacity_) ranks_[place] = rank;
    });
    __syncthreads();
    count_ = static_cast<int>(counters_.collected);
  }

  /// Drops the collected ranks that are under the bound. None moves to a place that is yet unread.
  __device__ __forceinline__ void compact() {
    collect([&](const auto& keep) {
#pragma unroll 1
      for (int first = 0; first < count_; first += blockDim.x) {
        const Rank rank = (*this)[first + threadIdx.x];
        __syncthreads();
        if (rank >= bound_) keep(rank);
      }
    });
  }

  /// A few lanes for each rank count the larger ones, which gives its place.
  __device__ __forceinline__ void sort_by_counting() {
    const LaneGroups groups{min(bit_width(blockDim.x - 1) - bit_width(max(count_, 1) - 1), 5)};
    const int own = threadIdx.x >> groups.lane_bits;
    const Rank rank = (*this)[own];
    vec<int, 1> place{};
    if (own < count_) {
#pragma unroll 4
      for (int i = groups.member(); i < count_; i += groups.lanes())
        place[0] += ranks_[i] > rank ? 1 : 0;
    }
    place = groups.sum(place, all_lanes);
    __syncthreads();
    if (own < count_ && groups.member() == 0) ranks_[place[0]] = rank;
  }

  __device__ __forceinline__ void sort_bitonic() {
    const int size = power_of_two_from(count_);
    for (int i = count_ + threadIdx.x; i < size; i += blockDim.x) ranks_[i] = no_rank;
    __syncthreads();
#pragma unroll 1
    for (int span = 2; span <= size; span *= 2) {
#pragma unroll 1
      for (int distance = span / 2; distance > 0; distance /= 2) {
#pragma unroll 1
        for (int pair = threadIdx.x; pair < size / 2; pair += blockDim.x) {
          const int i = 2 * pair - (pair & (distance - 1));
          const Rank a = ranks_[i];
          const Rank b = ranks_[i + distance];
          if ((a < b) != ((i & span) == 0)) continue;
          ranks_[i] = b;
          ranks_[i + distance] = a;
        }
        // A warp's 32 pairs lie in the same 64 ranks for as long as the distance is under 64.
        const int next = distance > 1 ? distance / 2 : span;
        max(distance, next) > warp_lanes ? __syncthreads() : __syncwarp();
      }
    }
  }

  Counters& counters_;
  Rank* ranks_;
  int k_;
  int capacity_;
  int count_ = 0;
  Rank bound_ = no_rank;
};

}  // namespace cuembed::detail::cuda

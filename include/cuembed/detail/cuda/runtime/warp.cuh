// Warp-level primitives: shuffles, scans and searches that all 32 lanes call together, and loads
// that a lane keeps in flight together.
#pragma once

#include <cstdint>

#include "cuembed/detail/base/lookups.hpp"
#include "cuembed/detail/cuda/tuning/tuning.hpp"

namespace cuembed::detail::cuda {

inline constexpr unsigned all_lanes = 0xffffffffU;

__device__ inline int lane_id() { return static_cast<int>(threadIdx.x % warp_lanes); }
__device__ inline int warp_id() { return static_cast<int>(threadIdx.x / warp_lanes); }

/// Returns `value`, but hides from the compiler that it is the same. What is computed from it is
/// then recomputed here, and not held in registers throughout a loop that needs them.
template <class T>
__device__ __forceinline__ T opaque(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

/// Makes the compiler compute `address` here, as before a wait or a loop, and not where it is used.
template <class T>
__device__ __forceinline__ T* computed_now(T* address) {
  asm volatile("" : "+l"(address));
  return address;
}

__device__ inline unsigned lanes_below() { return (1U << lane_id()) - 1U; }
__device__ inline unsigned lanes_above() { return ~1U << lane_id(); }

/// Applies `f` to each 32 bits of any plain type.
template <class T, class F>
__device__ __forceinline__ T map_words(const T& value, const F& f) {
  std::uint32_t words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof(T));
  CUEMBED_UNROLL
  for (std::uint32_t& word : words) word = f(word);
  T result;
  memcpy(&result, words, sizeof(T));
  return result;
}

template <class T>
__device__ __forceinline__ T from_lane(const T& value, int lane) {
  return map_words(value, [&](std::uint32_t word) { return __shfl_sync(all_lanes, word, lane); });
}

__device__ inline std::uint32_t or_of_lanes(std::uint32_t bits) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  return __reduce_or_sync(all_lanes, bits);
#else
  for (int distance = 1; distance < warp_lanes; distance *= 2) {
    bits |= __shfl_xor_sync(all_lanes, bits, distance);
  }
  return bits;
#endif
}

/// The sum of this lane's value and all lower lanes'.
__device__ inline std::uint32_t scan_lanes(std::uint32_t value) {
  CUEMBED_UNROLL
  for (int distance = 1; distance < warp_lanes; distance *= 2) {
    const std::uint32_t lower = __shfl_up_sync(all_lanes, value, distance);
    if (lane_id() >= distance) value += lower;
  }
  return value;
}

__device__ inline std::uint32_t sum_of_lanes(std::uint32_t value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  return __reduce_add_sync(all_lanes, value);
#else
  return __shfl_sync(all_lanes, scan_lanes(value), warp_lanes - 1);
#endif
}

/// The first i below `count` for which `holds(i)`, or `count`; 32 probes at a time. It stays in
/// range even if `holds` is not monotone.
template <class Predicate>
__device__ __forceinline__ std::uint32_t first_where(std::uint32_t count, const Predicate& holds) {
  std::uint32_t low = 0;
  while (low < count) {
    const std::uint32_t step = (count - low + warp_lanes - 1) / warp_lanes;
    const std::uint32_t probe = low + (lane_id() + 1) * step - 1;
    const unsigned hits = __ballot_sync(all_lanes, probe >= count || holds(probe));
    if (hits == 0) return count;
    low += (__ffs(hits) - 1) * step;
    count = min(count, low + step - 1);
  }
  return count;
}

/// A warp's lanes as equal groups, each of which works on one row.
struct LaneGroups {
  int lane_bits;

  __device__ int lanes() const { return 1 << lane_bits; }
  __device__ int count() const { return warp_lanes >> lane_bits; }
  __device__ int group() const { return lane_id() >> lane_bits; }
  __device__ int member() const { return lane_id() & (lanes() - 1); }
  __device__ unsigned own_lanes() const {
    return (all_lanes >> (warp_lanes - lanes())) << (lane_id() - member());
  }

  /// Sums `values` over each group. `callers` is the mask of the calling lanes, which must be whole
  /// groups. It is a barrier among them too.
  template <class T, int N>
  __device__ __forceinline__ vec<T, N> sum(vec<T, N> values, unsigned callers) const {
#pragma unroll 1
    for (int distance = 1; distance < lanes(); distance *= 2) {
      CUEMBED_UNROLL
      for (int i = 0; i < N; ++i) values[i] += __shfl_xor_sync(callers, values[i], distance);
    }
    __syncwarp(callers);
    return values;
  }

  /// Each group's share of `items`, rounded up.
  __device__ int share(int items) const {
    return static_cast<int>(ceil_div<unsigned>(items << lane_bits, warp_lanes));
  }
};

/// Tells the compiler that `address` is in global memory. A pointer that was loaded from memory is
/// otherwise generic, which makes its use slower.
template <class T>
__device__ __forceinline__ T* in_global(T* address) {
  __builtin_assume(__isGlobal(address));
  return address;
}

/// A cache hint for a load: data that is read `once` is evicted first.
enum class Use : std::uint8_t { again, once };

/// Loads N elements, or gives zeros unless `wanted`. It loads them as raw words, since the compiler
/// would unpack 16-bit elements right after the load.
template <int N, class T>
__device__ __forceinline__ vec<T, N> load_words(const T* address, bool wanted, Use use) {
  static_assert(word_count<vec<T, N>> == 1);
  Word<vec<T, N>> word{};
  const auto* const source = in_global(reinterpret_cast<const Word<vec<T, N>>*>(address));
  if (wanted && use == Use::once) word = __ldcs(source);
  if (wanted && use == Use::again) word = __ldca(source);
  return bit_cast<vec<T, N>>(word);
}

/// Asks L2 for a line. It is only a hint, so it may come before `await_earlier_kernels`.
__device__ inline void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The gathers below branch on the array's type once, around all N loads, so that the loads are in
// flight together. A negative position is skipped and gives zero.

template <class As, class T, Use use = Use::again, int N>
__device__ __forceinline__ vec<As, N> gather_typed(const void* array,
                                                   const vec<std::int32_t, N>& at) {
  vec<T, N> values{};
  CUEMBED_UNROLL
  for (int i = 0; i < N; ++i) {
    if (at[i] < 0) continue;
    if constexpr (use == Use::once) {
      values[i] = __ldcs(static_cast<const T*>(array) + at[i]);
    } else {
      values[i] = *in_global(static_cast<const T*>(array) + at[i]);
    }
  }
  return cast<As>(values);
}

template <Use use = Use::again, int N>
__device__ __forceinline__ vec<std::int64_t, N> gather(InIntegers array,
                                                       const vec<std::int32_t, N>& at) {
  return array.is_64_bit ? gather_typed<std::int64_t, std::int64_t, use>(array.data, at)
                         : gather_typed<std::int64_t, std::int32_t, use>(array.data, at);
}

/// Gives ones if there are no weights.
template <class Weight, class Void, int N>
__device__ __forceinline__ vec<Weight, N> gather_weights(UntypedFloats<Void> weights,
                                                         const vec<std::int32_t, N>& at) {
  if (!weights) return vec<Weight, N>::filled(1);
  return with_dtype(weights.dtype, [&](auto type) {
    return gather_typed<Weight, typename decltype(type)::type>(weights.data, at);
  });
}

}  // namespace cuembed::detail::cuda

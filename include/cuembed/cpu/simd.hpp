// The instruction sets that the engines are compiled for, and the choice among them at run time.
//
// Each is a `Math` for reducers and sinks, with `run(f)`, which calls `f` compiled for that set,
// and `tile_blocks`, the blocks of 8 float sums that its registers hold.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "cuembed/core/reducers.hpp"
#include "cuembed/cpu/tuning.hpp"

#if defined(__GNUC__)
#define CUEMBED_CPU_KERNEL __attribute__((flatten, noinline))
#else
#define CUEMBED_CPU_KERNEL
#endif

#if defined(__GNUC__) && !defined(__CUDACC__)
#define CUEMBED_CPU_UNROLL _Pragma("GCC unroll 8")
#else
#define CUEMBED_CPU_UNROLL
#endif

#if defined(__GNUC__) && defined(__x86_64__) && !defined(__CUDA_ARCH__)
#include <cpuid.h>
#define CUEMBED_AVX2 __attribute__((target("avx2,fma,f16c,bmi,popcnt")))
#endif

namespace cuembed::detail::cpu {

/// Whatever the compiler targets anyway.
struct BaselineMath : PortableMath {
  static constexpr int tile_blocks = 2;

  template <class F>
  CUEMBED_CPU_KERNEL static void run(const F& f) {
    f();
  }
};

#if defined(CUEMBED_AVX2)
// Vector extensions and three lines of assembly, since nvcc cannot parse the <immintrin.h> of
// every GCC that it supports.
namespace avx2 {

using Floats = float __attribute__((vector_size(32)));
using Words = std::uint32_t __attribute__((vector_size(32)));
using Packed = std::uint64_t __attribute__((vector_size(16)));

inline bool is_supported() {
  static const bool supported = [] {
    unsigned a = 0;
    unsigned b = 0;
    unsigned c = 0;
    unsigned d = 0;
    const bool has_f16c = __get_cpuid(1, &a, &b, &c, &d) != 0 && (c & bit_F16C) != 0;
    __builtin_cpu_init();
    return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __builtin_cpu_supports("bmi") && __builtin_cpu_supports("popcnt");
  }();
  return supported;
}

template <class T, int N>
CUEMBED_AVX2 inline vec<float, N> widen(const vec<T, N>& v) {
  Packed packed;
  if constexpr (N == 8) {
    std::memcpy(&packed, &v, sizeof(v));
  } else {
    std::uint64_t low = 0;
    std::memcpy(&low, &v, sizeof(v));
    packed = Packed{low, 0};
  }
  Words wide;
  if constexpr (std::is_same_v<T, float16>) {
    __asm__("vcvtph2ps %1, %0" : "=x"(wide) : "x"(packed));
  } else {
    __asm__("vpmovzxwd %1, %0" : "=x"(wide) : "x"(packed));
    wide = wide << 16;
  }
  vec<float, N> result;
  std::memcpy(&result, &wide, sizeof(result));
  return result;
}

CUEMBED_AVX2 inline vec<float16, 8> to_float16(const vec<float, 8>& v) {
  Floats wide;
  std::memcpy(&wide, &v, sizeof(v));
  Packed packed;
  __asm__("vcvtps2ph $0, %1, %0" : "=x"(packed) : "x"(wide));
  vec<float16, 8> result;
  std::memcpy(&result, &packed, sizeof(result));
  return result;
}

CUEMBED_AVX2 inline vec<float, 8> fma(float scale, const vec<float, 8>& v,
                                      const vec<float, 8>& sum) {
  Floats x;
  Floats y;
  std::memcpy(&x, &v, sizeof(v));
  std::memcpy(&y, &sum, sizeof(sum));
  y = x * scale + y;
  vec<float, 8> result;
  std::memcpy(&result, &y, sizeof(result));
  return result;
}

}  // namespace avx2

struct Avx2Math {
  static constexpr int tile_blocks = 8;

  template <class F>
  CUEMBED_AVX2 CUEMBED_CPU_KERNEL static void run(const F& f) {
    f();
  }

  template <class To, class From, int N>
  CUEMBED_HD static vec<To, N> cast(const vec<From, N>& v) {
    if constexpr (std::is_same_v<To, From>) {
      return v;
    } else if constexpr (is_16_bit_float<From>) {
      return cast<To>(avx2::widen(v));
    } else if constexpr (std::is_same_v<To, float16> && std::is_same_v<From, float> && N == 8) {
      return avx2::to_float16(v);
    } else {
      return cuembed::cast<To>(v);
    }
  }

  template <class T, int N>
  CUEMBED_HD static vec<T, N> fma(Wide<T> scale, const vec<T, N>& v, const vec<T, N>& sum) {
    if constexpr (is_16_bit_float<T>) {
      const float rounded = cuembed::cast<float>(cuembed::cast<T>(scale));
      return cast<T>(fma(rounded, cast<float>(v), cast<float>(sum)));
    } else if constexpr (std::is_same_v<T, float> && N == 8) {
      return avx2::fma(scale, v, sum);
    } else {
      return PortableMath::fma(scale, v, sum);
    }
  }
};
#endif

/// Calls `f` with the best `Math` that this processor runs.
template <class F>
void with_best_math(const F& f) {
#if defined(CUEMBED_AVX2)
  if (avx2::is_supported()) return f(Avx2Math{});
#endif
  f(BaselineMath{});
}

/// How many rows of this size to ask for ahead of their use.
inline int prefetch_distance(std::int64_t row_bytes) {
  return static_cast<int>(
      std::clamp<std::int64_t>(tuning::prefetch_bytes / row_bytes, 1, tuning::max_prefetch_rows));
}

/// Asks for the cache lines of `bytes` bytes at `offset` from `row`, which may be any address.
inline void prefetch([[maybe_unused]] const void* row, [[maybe_unused]] std::int64_t offset,
                     [[maybe_unused]] std::int64_t bytes) {
#if defined(__GNUC__)
  const std::uintptr_t first = reinterpret_cast<std::uintptr_t>(row) + offset;
  // NOLINTBEGIN(performance-no-int-to-ptr): pointer arithmetic on an absent row is undefined
  for (std::int64_t at = 0; at < bytes; at += tuning::cache_line) {
    __builtin_prefetch(reinterpret_cast<const void*>(first + at));
  }
  __builtin_prefetch(reinterpret_cast<const void*>(first + bytes - 1));
  // NOLINTEND(performance-no-int-to-ptr)
  // GCC takes a function that only prefetches for one without effect, and drops calls to it.
  __asm__ volatile("");
#endif
}

}  // namespace cuembed::detail::cpu

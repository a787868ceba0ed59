// Conversions and arithmetic in AVX2 registers, for processors that turn out to have them.
//
// It is written in vector extensions and a few lines of assembly, since nvcc cannot parse the
// <immintrin.h> of every GCC that it supports.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "cuembed/vec.hpp"

#if defined(__GNUC__) && defined(__x86_64__) && !defined(__CUDA_ARCH__)
#include <cpuid.h>

#define CUEMBED_AVX2 __attribute__((target("avx2,fma,f16c,bmi,bmi2,popcnt")))

// Given the choice, Clang would first store what it has in a register.
#if defined(__clang__)
#define CUEMBED_REGISTER_OR_MEMORY "x"
#else
#define CUEMBED_REGISTER_OR_MEMORY "xm"
#endif

namespace cuembed::detail::cpu::avx2 {

using Floats = float __attribute__((vector_size(32)));
using Words = std::uint32_t __attribute__((vector_size(32)));
using Packed = std::uint64_t __attribute__((vector_size(16)));

template <class T, int Bytes>
struct Register {
  using type __attribute__((vector_size(Bytes))) = T;
};

inline bool is_supported() {
  static const bool supported = [] {
    unsigned a = 0;
    unsigned b = 0;
    unsigned c = 0;
    unsigned d = 0;
    const bool has_f16c = __get_cpuid(1, &a, &b, &c, &d) != 0 && (c & bit_F16C) != 0;
    __builtin_cpu_init();
    return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2") &&
           __builtin_cpu_supports("popcnt");
  }();
  return supported;
}

/// The first N lanes of a register.
template <class T, int N, class Register>
CUEMBED_AVX2 inline vec<T, N> first_lanes(const Register& lanes) {
  vec<T, N> result;
  std::memcpy(&result, &lanes, sizeof(result));
  return result;
}

template <int N>
CUEMBED_AVX2 inline void to_register(const vec<float, N>& v, Floats& lanes) {
  if constexpr (N == 8) {
    std::memcpy(&lanes, &v, sizeof(v));
  } else {
    lanes = Floats{v[0], v[1 % N], v[2 % N], v[3 % N]};
  }
}

/// Left to itself GCC copies in two halves, and the next read of the whole then stalls.
CUEMBED_AVX2 inline vec<float, 8> copy(const vec<float, 8>& v) {
  Floats lanes;
  to_register(v, lanes);
  return {lanes[0], lanes[1], lanes[2], lanes[3], lanes[4], lanes[5], lanes[6], lanes[7]};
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
    __asm__("vcvtph2ps %1, %0" : "=x"(wide) : CUEMBED_REGISTER_OR_MEMORY(packed));
  } else {
    __asm__("vpmovzxwd %1, %0" : "=x"(wide) : CUEMBED_REGISTER_OR_MEMORY(packed));
    wide = wide << 16;
  }
  return first_lanes<float, N>(wide);
}

template <class T, int N>
CUEMBED_AVX2 inline vec<T, N> narrow(const vec<float, N>& v) {
  Floats wide;
  to_register(v, wide);
  Packed packed;
  if constexpr (std::is_same_v<T, float16>) {
    __asm__("vcvtps2ph $0, %1, %0" : "=x"(packed) : "x"(wide));
  } else {
    Words bits;
    std::memcpy(&bits, &wide, sizeof(bits));
    Words is_nan;
    __asm__("vcmpunordps %1, %1, %0" : "=x"(is_nan) : "x"(wide));
    const Words rounded = bits + 0x7fffU + ((bits >> 16) & 1U);
    bits = ((rounded & ~is_nan) | ((bits | 0x00400000U) & is_nan)) >> 16;
    __asm__("vextracti128 $1, %t1, %0\n\tvpackusdw %0, %x1, %0" : "=&x"(packed) : "x"(bits));
  }
  return first_lanes<T, N>(packed);
}

template <class T, int N>
CUEMBED_AVX2 inline vec<T, N> fma(T scale, const vec<T, N>& v, const vec<T, N>& sum) {
  constexpr int bytes = sizeof(v) < 32 ? sizeof(v) : 32;
  vec<T, N> result;
  const auto one_register = [&](int first) CUEMBED_AVX2 {
    typename Register<T, bytes>::type x;
    decltype(x) y;
    std::memcpy(&x, &v[first], sizeof(x));
    std::memcpy(&y, &sum[first], sizeof(y));
    y = x * scale + y;
    std::memcpy(&result[first], &y, sizeof(y));
  };
  one_register(0);
  if constexpr (sizeof(v) > 32) one_register(N / 2);
  return result;
}

}  // namespace cuembed::detail::cpu::avx2
#endif

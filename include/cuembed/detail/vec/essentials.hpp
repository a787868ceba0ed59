// The subset of vec.hpp that the library's own kernels use: conversions, loads, stores and sums. It
// compiles faster than the whole, and does not include <math.h>.
#pragma once

#include "cuembed/detail/vec/cast.hpp"
#include "cuembed/detail/vec/memory.hpp"

namespace cuembed {
namespace detail {

/// The type of a sum or a product of Ts: float for the small floats, and at least int.
template <class T>
using Total = decltype(+Wide<T>{});

#if CUEMBED_SM >= 800
template <class T>
CUEMBED_HD Paired<T> fused(Paired<T> a, Paired<T> b, Paired<T> c) {
  unsigned bits;
  if constexpr (is_same<T, float16>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(bits) : "r"(a.bits()), "r"(b.bits()), "r"(c.bits()));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(bits) : "r"(a.bits()), "r"(b.bits()), "r"(c.bits()));
  }
  return Paired<T>::of(bits);
}
#endif

template <class T>
CUEMBED_HD auto multiply_add(T a, T b, T c) {
  // Where the host can fuse the two, GCC does so in only some copies of a loop, and their bits
  // differ.
#if !CUEMBED_ON_GPU && defined(__FP_FAST_FMA) && defined(__FP_FAST_FMAF)
  if constexpr (is_same<T, float>) return __builtin_fmaf(a, b, c);
  if constexpr (is_same<T, double>) return __builtin_fma(a, b, c);
#endif
  return a * b + c;
}

/// The `+` that code in this namespace gets, with or without operators.hpp. It adds one element at
/// a time, as the kernels were tuned, and gives the same numbers as the packed one.
template <class T, int N>
CUEMBED_HD vec<T, N> operator+(const vec<T, N>& a, const vec<T, N>& b) {
  using W = Wide<T>;
  vec<T, N> result;
  CUEMBED_UNROLL
  for (int i = 0; i < N; ++i) result[i] = cast<T>(cast<W>(a[i]) + cast<W>(b[i]));
  return result;
}

}  // namespace detail

/// `a * b + c` in each element. The GPU rounds once; a host that cannot fuse them rounds the
/// product too.
template <class T, int N>
CUEMBED_HD vec<T, N> fma(const vec<T, N>& a, const vec<T, N>& b, const vec<T, N>& c) {
  vec<T, N> result;
#if CUEMBED_SM >= 800
  if constexpr (detail::is_16_bit_float<T> && N % 2 == 0) {
    auto sums = detail::pairs_of(c);
    CUEMBED_UNROLL
    for (int i = 0; i < N / 2; ++i) {
      sums[i] = detail::fused(detail::pairs_of(a)[i], detail::pairs_of(b)[i], sums[i]);
    }
    result = detail::bit_cast<vec<T, N>>(sums);
  } else
#endif
  {
    using W = detail::Wide<T>;
    CUEMBED_UNROLL
    for (int i = 0; i < N; ++i)
      result[i] = cast<T>(detail::multiply_add(cast<W>(a[i]), cast<W>(b[i]), cast<W>(c[i])));
  }
  return result;
}

/// The sum of the elements, first to last: in float for the small floats, in int for the small
/// integers and bool.
template <class T, int N>
CUEMBED_HD detail::Total<T> sum(const vec<T, N>& v) {
  auto total = cast<detail::Total<T>>(v[0]);
  CUEMBED_UNROLL
  for (int i = 1; i < N; ++i) total += cast<detail::Total<T>>(v[i]);
  return total;
}

}  // namespace cuembed

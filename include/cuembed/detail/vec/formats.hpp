// Conversions of single numbers, by the GPU's instructions where it has them.
#pragma once

#include "cuembed/detail/vec/types.hpp"

namespace cuembed {
namespace detail {

CUEMBED_HD float widen(bfloat16 x) { return bit_cast<float>(unsigned{x.bits} << 16); }

CUEMBED_HD float widen(float16 x) {
#if CUEMBED_SM > 0
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
#elif defined(__HIP_DEVICE_COMPILE__)
  return bit_cast<_Float16>(x);
#else
  const unsigned magnitude = x.bits & 0x7fffU;
  unsigned bits = (magnitude << 13) + ((127U - 15U) << 23);
  if (magnitude >= 0x7c00U) bits |= 0x7f800000U;
  if (magnitude < 0x0400U) bits = bit_cast<unsigned>(static_cast<float>(magnitude) * 0x1p-24F);
  return bit_cast<float>(bits | ((x.bits & 0x8000U) << 16));
#endif
}

CUEMBED_HD bfloat16 to_bfloat16(float x) {
#if CUEMBED_SM >= 800
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return {bits};
#else
  const auto bits = bit_cast<unsigned>(x);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  const unsigned rounded = is_nan ? bits | 0x00400000U : bits + 0x7fffU + ((bits >> 16) & 1U);
  return {static_cast<unsigned short>(rounded >> 16)};
#endif
}

CUEMBED_HD float16 to_float16(float x) {
#if CUEMBED_SM > 0
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return {bits};
#elif defined(__HIP_DEVICE_COMPILE__)
  return bit_cast<float16>(static_cast<_Float16>(x));
#else
  const auto bits = bit_cast<unsigned>(x);
  const unsigned magnitude = bits & 0x7fffffffU;
  unsigned result = 0;
  if (magnitude >= (127U + 16U) << 23) {
    result = magnitude > 0x7f800000U ? 0x7e00U : 0x7c00U;
  } else if (magnitude < (127U - 14U) << 23) {
    // The floats above 0.5 are spaced like binary16's subnormals, so this sum does the rounding.
    result = bit_cast<unsigned>(bit_cast<float>(magnitude) + 0.5F) - 0x3f000000U;
  } else {
    result = (magnitude - ((127U - 15U) << 23) + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
  }
  return {static_cast<unsigned short>(result | ((bits >> 16) & 0x8000U))};
#endif
}

CUEMBED_HD float widen(float8_e5m2 x) {
  return widen(float16{static_cast<unsigned short>(x.bits << 8)});
}

/// Two E4M3 numbers, in the upper bytes of the halves, as float16s that are 256 times too small.
CUEMBED_HD unsigned e4m3_as_small_halves(unsigned spread) {
  const unsigned magnitudes = (spread >> 1) & 0x3f803f80U;
  // Only a NaN, which is all ones, carries into the exponent's top bit.
  return (spread & 0x80008000U) | magnitudes | ((magnitudes + 0x00800080U) & 0x40004000U);
}

#if CUEMBED_FP8_INSTRUCTIONS
CUEMBED_HD unsigned e4m3_pair_to_halves(unsigned short pair) {
  unsigned halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}

template <class T>
CUEMBED_HD unsigned short saturated_pair(float low, float high) {
  unsigned short pair;
  if constexpr (is_same<T, float8_e4m3>) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
  return pair;
}
#endif

CUEMBED_HD float widen(float8_e4m3 x) {
#if CUEMBED_FP8_INSTRUCTIONS
  return widen(float16{static_cast<unsigned short>(e4m3_pair_to_halves(x.bits))});
#else
  const unsigned halves = e4m3_as_small_halves(unsigned{x.bits} << 8);
  return widen(float16{static_cast<unsigned short>(halves)}) * 256.0F;
#endif
}

/// The bits of the 8-bit float nearest to x among the finite ones, or of NaN for NaN.
template <class T>
CUEMBED_HD unsigned char saturated_bits(float x) {
#if CUEMBED_FP8_INSTRUCTIONS
  return static_cast<unsigned char>(saturated_pair<T>(x, 0.0F));
#else
  constexpr bool e4m3 = is_same<T, float8_e4m3>;
  constexpr unsigned dropped = e4m3 ? 20 : 21;
  constexpr unsigned bias = e4m3 ? 7 : 15;
  constexpr unsigned largest = e4m3 ? 0x7e : 0x7b;
  const auto bits = bit_cast<unsigned>(x);
  const unsigned magnitude = bits & 0x7fffffffU;
  unsigned result = 0;
  if (magnitude < (128U - bias) << 23) {
    // The floats above this one are spaced like T's subnormals, so the sum does the rounding.
    constexpr unsigned base = (128U - bias + dropped) << 23;
    result = bit_cast<unsigned>(bit_cast<float>(magnitude) + bit_cast<float>(base)) - base;
  } else {
    const unsigned half_step = (1U << (dropped - 1)) - 1U + ((magnitude >> dropped) & 1U);
    result = (magnitude - ((127U - bias) << 23) + half_step) >> dropped;
  }
  if (result > largest) result = magnitude > 0x7f800000U ? 0x7fU : largest;
  return static_cast<unsigned char>(result | ((bits >> 24) & 0x80U));
#endif
}

/// 1 if x rounds past T's largest number, whose successor is NaN in E4M3 and infinity in E5M2.
template <class T>
CUEMBED_HD unsigned overflow_of(float x) {
  const auto size = bit_cast<float>(bit_cast<unsigned>(x) & 0x7fffffffU);
  return is_same<T, float8_e4m3> ? size > 464.0F : size >= 61440.0F;
}

// An inexact result gets an odd last bit, so that rounding it again to fewer bits rounds once.
CUEMBED_HD float round_to_odd(double x) {
  const auto nearest = static_cast<float>(x);
  const auto bits = bit_cast<unsigned>(nearest);
  const double error = x < 0 ? nearest - x : x - nearest;
  if (error > 0) return bit_cast<float>(bits | 1U);
  if (error < 0) return bit_cast<float>((bits - 1U) | 1U);
  return nearest;
}

/// Whether `From` can go to the small float `To` by way of float and still be rounded only once.
/// An integer that float must round overflows all of them but bfloat16.
template <class To, class From>
inline constexpr bool passes_through_float = is_same<Wide<From>, float> || sizeof(From) <= 2 ||
                                             (is_any_integer<From> && !is_same<To, bfloat16>);

}  // namespace detail

/// Converts one number, rounding once, to nearest even; to an integer it truncates, as C++ does.
/// Overflow of a float type gives infinity, or NaN in `float8_e4m3`, which has no infinity.
template <class To, class From>
CUEMBED_HD To cast(From x) {
  if constexpr (detail::is_same<To, From>) {
    return x;
  } else if constexpr (detail::is_foreign<From>) {
    return cast<To>(detail::bit_cast<detail::OwnFormat<From>>(x));
  } else if constexpr (detail::is_foreign<To>) {
    return detail::bit_cast<To>(cast<detail::OwnFormat<To>>(x));
  } else if constexpr (detail::is_small_float<From>) {
    return cast<To>(detail::widen(x));
  } else if constexpr (!detail::is_small_float<To>) {
    return static_cast<To>(x);
  } else if constexpr (!detail::passes_through_float<To, From>) {
    return cast<To>(detail::round_to_odd(static_cast<double>(x)));
  } else if constexpr (detail::is_same<To, float16>) {
    return detail::to_float16(static_cast<float>(x));
  } else if constexpr (detail::is_same<To, bfloat16>) {
    return detail::to_bfloat16(static_cast<float>(x));
  } else {
    const auto wide = static_cast<float>(x);
    const unsigned bits = detail::saturated_bits<To>(wide) + detail::overflow_of<To>(wide);
    return {static_cast<unsigned char>(bits)};
  }
}

}  // namespace cuembed

// The 16-bit number formats. They are our own types, so that a program's .cpp and .cu files agree
// on them and the CPU back end needs no CUDA header.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "cuembed/vec/config.hpp"

#if defined(__CUDACC__)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace cuembed {

/// IEEE 754 binary16, with the layout of CUDA's `__half`.
struct float16 {
  std::uint16_t bits;
};

/// The upper half of a float, with the layout of CUDA's `__nv_bfloat16`.
struct bfloat16 {
  std::uint16_t bits;
};

namespace detail {

template <class T>
inline constexpr bool is_16_bit_float = std::is_same_v<T, float16> || std::is_same_v<T, bfloat16>;

template <class To, class From>
CUEMBED_HD To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

CUEMBED_HD float widen(bfloat16 x) { return bit_cast<float>(std::uint32_t{x.bits} << 16); }

CUEMBED_HD float widen(float16 x) {
#if defined(__CUDA_ARCH__)
  return __half2float(__ushort_as_half(x.bits));
#else
  const std::uint32_t magnitude = x.bits & 0x7fffU;
  std::uint32_t bits = (magnitude << 13) + ((127U - 15U) << 23);
  if (magnitude >= 0x7c00U) bits |= 0x7f800000U;
  if (magnitude < 0x0400U) bits = bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  return bit_cast<float>(bits | ((x.bits & 0x8000U) << 16));
#endif
}

CUEMBED_HD bfloat16 to_bfloat16(float x) {
#if defined(__CUDA_ARCH__)
  return {__bfloat16_as_ushort(__float2bfloat16_rn(x))};
#else
  const auto bits = bit_cast<std::uint32_t>(x);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  const std::uint32_t rounded = is_nan ? bits | 0x00400000U : bits + 0x7fffU + ((bits >> 16) & 1U);
  return {static_cast<std::uint16_t>(rounded >> 16)};
#endif
}

CUEMBED_HD float16 to_float16(float x) {
#if defined(__CUDA_ARCH__)
  return {__half_as_ushort(__float2half_rn(x))};
#else
  const auto bits = bit_cast<std::uint32_t>(x);
  const std::uint32_t magnitude = bits & 0x7fffffffU;
  std::uint32_t result = 0;
  if (magnitude >= (127U + 16U) << 23) {
    result = magnitude > 0x7f800000U ? 0x7e00U : 0x7c00U;
  } else if (magnitude < (127U - 14U) << 23) {
    // The floats above 0.5 are spaced like binary16's subnormals, so this sum does the rounding.
    result = bit_cast<std::uint32_t>(bit_cast<float>(magnitude) + 0.5F) - 0x3f000000U;
  } else {
    result = (magnitude - ((127U - 15U) << 23) + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
  }
  return {static_cast<std::uint16_t>(result | ((bits >> 16) & 0x8000U))};
#endif
}

// An inexact result gets an odd last bit, so that rounding it again to 16 bits is one rounding.
CUEMBED_HD float round_to_odd(double x) {
  const auto nearest = static_cast<float>(x);
  const auto bits = bit_cast<std::uint32_t>(nearest);
  const double error = x < 0 ? nearest - x : x - nearest;
  if (error > 0) return bit_cast<float>(bits | 1U);
  if (error < 0) return bit_cast<float>((bits - 1U) | 1U);
  return nearest;
}

}  // namespace detail

/// Converts one number, rounding once, to nearest even. Overflow of a float type gives infinity.
template <class To, class From>
CUEMBED_HD To cast(From x) {
  if constexpr (std::is_same_v<To, From>) {
    return x;
  } else if constexpr (detail::is_16_bit_float<From>) {
    return cast<To>(detail::widen(x));
  } else if constexpr (!detail::is_16_bit_float<To>) {
    return static_cast<To>(x);
  } else if constexpr (!std::is_same_v<From, float>) {
    return cast<To>(detail::round_to_odd(static_cast<double>(x)));
  } else if constexpr (std::is_same_v<To, float16>) {
    return detail::to_float16(x);
  } else {
    return detail::to_bfloat16(x);
  }
}

}  // namespace cuembed

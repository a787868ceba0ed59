// Converts 8 codes of a quantized row to floats, before scale and bias, in AVX2.
#pragma once

#include <cstdint>
#include <cstring>

#include "cuembed/detail/cpu/simd/avx2.hpp"
#include "cuembed/detail/tables/quantized/formats.hpp"

#if defined(CUEMBED_AVX2)
namespace cuembed::detail::cpu::avx2 {

template <class Format>
CUEMBED_AVX2 inline vec<float, 8> code_numbers(const std::uint32_t* codes) {
  Floats numbers;
  if constexpr (Format::value == Quantization::int4) {
    const Words whole = ((Words{} + codes[0]) >> Words{0, 4, 8, 12, 16, 20, 24, 28}) & 15U;
    __asm__("vcvtdq2ps %1, %0" : "=x"(numbers) : "x"(whole));
  } else {
    std::uint64_t low = 0;
    std::memcpy(&low, codes, sizeof(low));
    const Packed bytes{low, 0};
    if constexpr (Format::value == Quantization::int8) {
      __asm__("vpmovzxbd %1, %0\n\tvcvtdq2ps %0, %0" : "=x"(numbers) : "x"(bytes));
    } else {
      constexpr bool is_e4m3 = Format::value == Quantization::fp8_e4m3;
      Register<std::uint16_t, 16>::type halves;
      __asm__("vpunpcklbw %2, %1, %0" : "=x"(halves) : "x"(Packed{}), "x"(bytes));
      if constexpr (is_e4m3) {
        // These are 256 times too small. Only a NaN carries into the exponent's top bit.
        const auto sizes = (halves >> 1) & 0x3f80;
        halves = (halves & 0x8000) | sizes | ((sizes + 0x80) & 0x4000);
      }
      __asm__("vcvtph2ps %1, %0" : "=x"(numbers) : "x"(halves));
      if constexpr (is_e4m3) numbers *= 256.0F;
    }
  }
  return first_lanes<float, 8>(numbers);
}

}  // namespace cuembed::detail::cpu::avx2
#endif

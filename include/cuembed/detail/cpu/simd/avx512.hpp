// A small matrix product in AVX-512. It is the only CPU loop that arithmetic limits, and not
// memory.
#pragma once

#include <cstdint>
#include <cstring>

#include "cuembed/detail/cpu/simd/simd.hpp"

#if defined(CUEMBED_AVX2)
namespace cuembed::detail::cpu::avx512 {

using Floats = float __attribute__((vector_size(64)));
inline constexpr int lanes = sizeof(Floats) / sizeof(float);

inline bool is_supported() {
  static const bool supported = avx2::is_supported() && __builtin_cpu_supports("avx512f");
  return supported;
}

/// Multiplies each of `rows` with `panels` matrices of `columns` x 16, which are `panel_stride`
/// apart. Each row's results are adjacent in `out`, which it sets or `adds` to.
template <int panels, int count>
__attribute__((target("avx512f,fma"), noinline)) void multiply(const float* const (&rows)[count],
                                                               const float* panel,
                                                               std::int64_t panel_stride,
                                                               int columns, bool adds, float* out,
                                                               std::int64_t out_stride) {
  Floats sums[count * panels] = {};
  for (int column = 0; column < columns; ++column, panel += lanes) {
    CUEMBED_CPU_UNROLL
    for (int i = 0; i < count * panels; ++i) {
      float number = 0;
      Floats factors;
      std::memcpy(&number, rows[i / panels] + column, sizeof(number));
      std::memcpy(&factors, panel + i % panels * panel_stride, sizeof(factors));
      sums[i] = factors * number + sums[i];
    }
  }
  CUEMBED_CPU_UNROLL
  for (int i = 0; i < count * panels; ++i) {
    float* const target = out + i / panels * out_stride + std::int64_t{i % panels} * lanes;
    Floats total = {};
    if (adds) std::memcpy(&total, target, sizeof(total));
    total += sums[i];
    std::memcpy(target, &total, sizeof(total));
  }
}

}  // namespace cuembed::detail::cpu::avx512
#endif

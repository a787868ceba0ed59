// The two CPU loops that gain from AVX-512. One is a small matrix product, which arithmetic limits.
// The other sums rows. With one load for a cache line and not two, a processor has more lines in
// flight, which makes float32 rows up to 1.7 times faster on a Zen 5.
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

#define CUEMBED_AVX512 __attribute__((target("avx512f,avx2,fma,f16c,bmi,bmi2,popcnt")))

/// The running sum of 16 columns, with the bits of the two `Half`s that it stands for. Those are
/// the `State<8>`s of a float sum or mean. GCC would not keep their `State<16>` in a register.
template <class Half>
struct LineState {
  Floats sum;
  float total;

  template <class Math, class T>
  CUEMBED_AVX512 void add(const vec<T, lanes>& row, float weight) {
    Floats numbers;
    if constexpr (std::is_same_v<T, float>) {
      std::memcpy(&numbers, &row, sizeof(row));
    } else {
      avx2::Words packed;
      std::memcpy(&packed, &row, sizeof(row));
      if constexpr (std::is_same_v<T, float16>) {
        __asm__("vcvtph2ps %1, %0" : "=v"(numbers) : CUEMBED_REGISTER_OR_MEMORY(packed));
      } else {
        __asm__("vpmovzxwd %1, %0\n\tvpslld $16, %0, %0"
                : "=v"(numbers)
                : CUEMBED_REGISTER_OR_MEMORY(packed));
      }
    }
    sum = numbers * weight + sum;
    total += weight;
  }

  CUEMBED_AVX512 void join(const Half& low, const Half& high) {
    avx2::Floats halves[2];
    avx2::to_register(columns(low), halves[0]);
    avx2::to_register(columns(high), halves[1]);
    Floats both;
    __asm__("vinsertf64x4 $1, %2, %g1, %0" : "=v"(both) : "v"(halves[0]), "v"(halves[1]));
    sum = both;
    if constexpr (has_total<Half>) total = low.total;
  }

  /// The 8 columns from `i` on.
  template <int i>
  CUEMBED_AVX512 Half half() const {
    const avx2::Floats own{sum[i],     sum[i + 1], sum[i + 2], sum[i + 3],
                           sum[i + 4], sum[i + 5], sum[i + 6], sum[i + 7]};
    Half state;
    columns(state) = avx2::first_lanes<float, 8>(own);
    if constexpr (has_total<Half>) state.total = total;
    return state;
  }

 private:
  template <class State>
  static auto& columns(State& state) {
    if constexpr (has_total<Half>) {
      return state.rows.sum;
    } else {
      return state.sum;
    }
  }
};

/// For tiles of `LineState`s.
struct Math : Avx2Math {
  static constexpr int tile_blocks = 16;

  template <class F>
  CUEMBED_AVX512 CUEMBED_CPU_KERNEL static void run(const F& f) {
    f();
  }
};

/// Multiplies each of `rows` with `panels` matrices of `columns` x 16, which are `panel_stride`
/// apart. Each row's results are adjacent in `out`, which it sets or `adds` to.
template <int panels, int count>
CUEMBED_AVX512 __attribute__((noinline)) void multiply(const float* const (&rows)[count],
                                                       const float* panel,
                                                       std::int64_t panel_stride, int columns,
                                                       bool adds, float* out,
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

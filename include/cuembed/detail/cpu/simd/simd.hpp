// The instruction sets that the engines are compiled for, and the choice among them at run time.
//
// Each is a `Math` type for reducers and sinks, like `PortableMath`. Its `run(f)` calls `f`
// compiled for those instructions, and `tile_blocks` is how many vectors of 8 float sums fit in its
// registers.
#pragma once

#include <type_traits>

#include "cuembed/detail/cpu/simd/avx2_codes.hpp"
#include "cuembed/detail/cpu/simd/avx2_selects.hpp"
#include "cuembed/detail/engine/reducers.hpp"

#if defined(__GNUC__)
#define CUEMBED_CPU_KERNEL __attribute__((flatten, noinline))
#else
#define CUEMBED_CPU_KERNEL
#endif

#if defined(__GNUC__) && !defined(__CUDACC__)
#define CUEMBED_CPU_UNROLL _Pragma("GCC unroll 16")
#else
#define CUEMBED_CPU_UNROLL
#endif

namespace cuembed::detail::cpu {

/// Hides how a pointer was computed, so that the compiler keeps it in a register and does not redo
/// the address arithmetic at each use.
template <class T>
T* opaque(T* pointer) {
#if defined(__GNUC__)
  __asm__("" : "+r"(pointer));
#endif
  return pointer;
}

/// Keeps the compiler from moving loads and prefetches past this point.
inline void keep_accesses_in_order() {
#if defined(__GNUC__)
  __asm__ volatile("" ::: "memory");
#endif
}

/// Whether a reducer's state has a total of the weights.
template <class State, class = void>
inline constexpr bool has_total = false;
template <class State>
inline constexpr bool has_total<State, std::void_t<decltype(State::total)>> = true;

/// Whatever the compiler targets anyway.
struct BaselineMath : PortableMath {
  static constexpr int tile_blocks = 2;

  template <class F>
  CUEMBED_CPU_KERNEL static void run(const F& f) {
    f();
  }
};

#if defined(CUEMBED_AVX2)
struct Avx2Math {
  static constexpr int tile_blocks = 8;
  static constexpr bool has_selects = true;

  template <class F>
  CUEMBED_AVX2 CUEMBED_CPU_KERNEL static void run(const F& f) {
    f();
  }

  template <class To, class From, int N>
  CUEMBED_HD static vec<To, N> cast(const vec<From, N>& v) {
    if constexpr (std::is_same_v<vec<To, N>, vec<float, 8>> && std::is_same_v<From, float>) {
      return avx2::copy(v);
    } else if constexpr (std::is_same_v<To, From>) {
      return v;
    } else if constexpr (is_16_bit_float<From>) {
      return cast<To>(avx2::widen(v));
    } else if constexpr (is_16_bit_float<To> && std::is_same_v<From, float>) {
      return avx2::narrow<To>(v);
    } else {
      return cuembed::cast<To>(v);
    }
  }

  template <class T, int N>
  CUEMBED_HD static vec<T, N> fma(Wide<T> scale, const vec<T, N>& v, const vec<T, N>& sum) {
    if constexpr (is_16_bit_float<T>) {
      const float rounded = cast<float>(cast<T>(vec<float, 1>{scale}))[0];
      return cast<T>(fma(rounded, cast<float>(v), cast<float>(sum)));
    } else if constexpr (N > 1) {
      return avx2::fma(scale, v, sum);
    } else {
      return PortableMath::fma(scale, v, sum);
    }
  }

  template <class State>
  CUEMBED_HD static void offer(State& state, const vec<float, 8>& row, std::uint32_t tag) {
    avx2::offer(state, row, tag);
  }

  template <class T>
  CUEMBED_HD static vec<float, 8> round_with_noise(const vec<float, 8>& values, const Noise& noise,
                                                   std::uint32_t row, int column) {
    return avx2::round_with_noise<T>(values, noise, row, column);
  }

  template <class Format>
  CUEMBED_HD static vec<float, 8> code_numbers(const std::uint32_t* codes) {
    return avx2::code_numbers<Format>(codes);
  }

  static vec<float, 8> keep_won(const vec<float, 8>& values, const std::int32_t* winners,
                                std::int32_t position) {
    return avx2::keep_won(values, winners, position);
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

}  // namespace cuembed::detail::cpu

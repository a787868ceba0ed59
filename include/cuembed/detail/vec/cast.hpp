// Conversions of vectors, two elements at a time where the GPU can.
#pragma once

#include "cuembed/detail/vec/formats.hpp"
#include "cuembed/detail/vec/vec.hpp"

namespace cuembed {
namespace detail {

/// Two 16-bit numbers in one register, the first in its low half.
template <class T>
struct alignas(4) Paired {
  unsigned short low;
  unsigned short high;

  // Copied as one word, as CUDA's own pairs are, so that nvcc does not take the register apart.
  Paired() = default;
  CUEMBED_HD Paired(const Paired& other) { word() = other.bits(); }
  CUEMBED_HD Paired& operator=(const Paired& other) {
    word() = other.bits();
    return *this;
  }

  CUEMBED_HD unsigned& word() { return *reinterpret_cast<unsigned*>(this); }
  CUEMBED_HD unsigned bits() const { return *reinterpret_cast<const unsigned*>(this); }
  CUEMBED_HD static Paired of(unsigned bits) {
    Paired pair;
    pair.word() = bits;
    return pair;
  }
};

template <class T, int N>
CUEMBED_HD vec<Paired<T>, N / 2> pairs_of(const vec<T, N>& v) {
  return bit_cast<vec<Paired<T>, N / 2>>(v);
}

#if CUEMBED_SM >= 800
CUEMBED_HD vec<float, 2> unpack(Paired<float16> pair) {
  float low;
  float high;
  asm("{.reg .f16 low, high; mov.b32 {low, high}, %1; cvt.f32.f16 %0, low;}"
      : "=f"(low)
      : "r"(pair.bits()));
  asm("{.reg .f16 low, high; mov.b32 {low, high}, %1; cvt.f32.f16 %0, high;}"
      : "=f"(high)
      : "r"(pair.bits()));
  return {{low, high}};
}

CUEMBED_HD vec<float, 2> unpack(Paired<bfloat16> pair) {
  const unsigned bits = pair.bits();
  return {{__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000U)}};
}

template <class T>
CUEMBED_HD Paired<T> pack(float low, float high) {
  unsigned bits;
  if constexpr (is_same<T, float16>) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
  }
  return Paired<T>::of(bits);
}

/// Pair number `Which` of the 8-bit floats in `word`, as two float16s.
template <class T, int Which>
CUEMBED_HD unsigned halves_of(unsigned word) {
  constexpr unsigned to_upper_bytes = Which == 0 ? 0x1404 : 0x3424;
  if constexpr (is_same<T, float8_e5m2>) {
    return __byte_perm(word, 0, to_upper_bytes);
  } else {
#if CUEMBED_FP8_INSTRUCTIONS
    // The conversion reads either half of a register, which a shift would hide from ptxas.
    unsigned short pairs[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(pairs[0]), "=h"(pairs[1]) : "r"(word));
    return e4m3_pair_to_halves(pairs[Which]);
#else
    unsigned halves = e4m3_as_small_halves(__byte_perm(word, 0, to_upper_bytes));
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(halves) : "r"(0x5c005c00U));  // by 256
    return halves;
#endif
  }
}

template <class T, int N>
CUEMBED_HD vec<float16, N> to_halves(const vec<T, N>& v) {
  constexpr int pairs_in_word = N % 4 == 0 ? 2 : 1;
  using Word = Conditional<pairs_in_word == 2, unsigned, unsigned short>;
  const auto words = bit_cast<vec<Word, N / 2 / pairs_in_word>>(v);
  vec<unsigned, N / 2> pairs;
  CUEMBED_UNROLL
  for (int i = 0; i < N / 2; ++i) {
    const Word word = words[i / pairs_in_word];
    pairs[i] = i % pairs_in_word == 0 ? halves_of<T, 0>(word) : halves_of<T, 1>(word);
  }
  return bit_cast<vec<float16, N>>(pairs);
}

/// Pairs of 8-bit floats as one vector. nvcc alone would join them byte by byte.
template <class T, int Count>
CUEMBED_HD vec<T, 2 * Count> from_pairs(const vec<unsigned short, Count>& pairs) {
  if constexpr (Count % 2 == 0) {
    vec<unsigned, Count / 2> words;
    CUEMBED_UNROLL
    for (int i = 0; i < Count / 2; ++i) {
      asm("mov.b32 %0, {%1, %2};" : "=r"(words[i]) : "h"(pairs[2 * i]), "h"(pairs[2 * i + 1]));
    }
    return bit_cast<vec<T, 2 * Count>>(words);
  } else {
    return bit_cast<vec<T, 2 * Count>>(pairs);
  }
}
#endif

}  // namespace detail

/// Converts each element as the scalar `cast` does.
template <class To, class From, int N>
CUEMBED_HD vec<To, N> cast(const vec<From, N>& v) {
  vec<To, N> result;
#if CUEMBED_SM >= 800
  constexpr bool by_pairs = N % 2 == 0 && !detail::is_same<To, From>;
  if constexpr (by_pairs && detail::is_16_bit_float<From> && detail::is_same<To, float>) {
    const auto pairs = detail::pairs_of(v);
    CUEMBED_UNROLL
    for (int i = 0; i < N / 2; ++i) {
      const vec<float, 2> both = detail::unpack(pairs[i]);
      result[2 * i] = both[0];
      result[2 * i + 1] = both[1];
    }
  } else if constexpr (by_pairs && detail::is_16_bit_float<To> && detail::is_same<From, float>) {
    vec<detail::Paired<To>, N / 2> pairs;
    CUEMBED_UNROLL
    for (int i = 0; i < N / 2; ++i) pairs[i] = detail::pack<To>(v[2 * i], v[2 * i + 1]);
    result = detail::bit_cast<vec<To, N>>(pairs);
  } else if constexpr (by_pairs && detail::is_8_bit_float<From>) {
    if constexpr (detail::is_same<To, float16>) {
      result = detail::to_halves(v);
    } else {
      result = cast<To>(cast<float>(detail::to_halves(v)));
    }
#if CUEMBED_FP8_INSTRUCTIONS
  } else if constexpr (by_pairs && detail::is_8_bit_float<To> && detail::is_same<From, float>) {
    vec<unsigned short, N / 2> pairs;
    CUEMBED_UNROLL
    for (int i = 0; i < N / 2; ++i) {
      const unsigned overflows =
          detail::overflow_of<To>(v[2 * i]) | detail::overflow_of<To>(v[2 * i + 1]) << 8;
      pairs[i] = static_cast<unsigned short>(detail::saturated_pair<To>(v[2 * i], v[2 * i + 1]) +
                                             overflows);
    }
    result = detail::from_pairs<To>(pairs);
#endif
  } else if constexpr (by_pairs && detail::is_small_float<To> && !detail::is_same<From, float> &&
                       detail::passes_through_float<To, From> && !detail::is_foreign<From>) {
    result = cast<To>(cast<float>(v));
  } else
#endif
  {
    CUEMBED_UNROLL
    for (int i = 0; i < N; ++i) result[i] = cast<To>(v[i]);
  }
  return result;
}

}  // namespace cuembed

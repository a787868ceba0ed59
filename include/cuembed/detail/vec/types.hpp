// The element types, and what the other files ask about a type.
//
// The small floats are our own types, so that a program's .cpp and .cu files agree on them and no
// CUDA header is needed.
#pragma once

#include "cuembed/detail/vec/config.hpp"

// NOLINTBEGIN(bugprone-reserved-identifier)
struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;
// NOLINTEND(bugprone-reserved-identifier)
struct hip_bfloat16;

namespace cuembed {

/// IEEE 754 binary16, with the layout of CUDA's `__half`.
struct float16 {
  unsigned short bits;
};

/// The upper half of a float, with the layout of CUDA's `__nv_bfloat16`.
struct bfloat16 {
  unsigned short bits;
};

/// OCP's E4M3, also called e4m3fn, with the layout of `__nv_fp8_e4m3`: up to 448, no infinity.
struct float8_e4m3 {
  unsigned char bits;
};

/// OCP's E5M2, the upper half of a float16, with the layout of `__nv_fp8_e5m2`: up to 57344.
struct float8_e5m2 {
  unsigned char bits;
};

namespace detail {

// In place of <type_traits>, which NVRTC lacks.
template <class A, class B>
inline constexpr bool is_same = false;
template <class A>
inline constexpr bool is_same<A, A> = true;

template <class T, class... Choices>
inline constexpr bool is_one_of = (is_same<T, Choices> || ...);

template <class T>
struct Is {
  using type = T;
};

template <bool Condition, class Then, class Else>
struct Choice : Is<Then> {};
template <class Then, class Else>
struct Choice<false, Then, Else> : Is<Else> {};

template <bool Condition, class Then, class Else>
using Conditional = typename Choice<Condition, Then, Else>::type;

template <class T>
struct Unqualified : Is<T> {};
template <class T>
struct Unqualified<T&> : Unqualified<T> {};
template <class T>
struct Unqualified<const T> : Is<T> {};

template <bool Condition>
struct Enabled {};
template <>
struct Enabled<true> : Is<int> {};

template <bool Condition>
using EnableIf = typename Enabled<Condition>::type;

template <class T>
inline constexpr bool is_8_bit_float = is_one_of<T, float8_e4m3, float8_e5m2>;

template <class T>
inline constexpr bool is_16_bit_float = is_one_of<T, float16, bfloat16>;

template <class T>
inline constexpr bool is_small_float = is_8_bit_float<T> || is_16_bit_float<T>;

template <class T>
inline constexpr bool is_any_float = is_small_float<T> || is_one_of<T, float, double>;

template <class T>
inline constexpr bool is_signed_integer = is_one_of<T, signed char, short, int, long, long long> ||
                                          (is_same<T, char> && static_cast<char>(-1) < 1);

/// bool does not count as an integer.
template <class T>
inline constexpr bool is_any_integer =
    is_signed_integer<T> ||
    is_one_of<T, char, unsigned char, unsigned short, unsigned, unsigned long, unsigned long long>;

template <class T>
inline constexpr bool is_element = is_any_float<T> || is_any_integer<T> || is_same<T, bool>;

/// The type that arithmetic on T runs in.
template <class T>
using Wide = Conditional<is_small_float<T>, float, T>;

template <class T>
struct FormatOf : Is<T> {};
template <class T>
struct FormatOf<const T> : FormatOf<T> {};
template <>
struct FormatOf<__half> : Is<float16> {};
template <>
struct FormatOf<__nv_bfloat16> : Is<bfloat16> {};
template <>
struct FormatOf<hip_bfloat16> : Is<bfloat16> {};
template <>
struct FormatOf<__nv_fp8_e4m3> : Is<float8_e4m3> {};
template <>
struct FormatOf<__nv_fp8_e5m2> : Is<float8_e5m2> {};

/// Our type with the layout of a CUDA or HIP scalar; any other type itself.
template <class T>
using OwnFormat = typename FormatOf<T>::type;

template <class T>
inline constexpr bool is_foreign = !is_same<OwnFormat<T>, T>;

template <class To, class From>
CUEMBED_HD To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
#if defined(__HIPCC__)
  __builtin_memcpy(static_cast<void*>(&to), &from, sizeof(To));
#else
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
#endif
  return to;
}

}  // namespace detail
}  // namespace cuembed

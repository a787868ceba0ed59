// Conversions that cannot overflow.
#pragma once

#if !defined(__CUDACC_RTC__)
#include <math.h>
#endif

#include "cuembed/detail/vec/cast.hpp"

namespace cuembed {
namespace detail {

/// The largest finite T, as a `Wide<T>`.
template <class T>
CUEMBED_HD constexpr Wide<T> largest_finite() {
  if constexpr (is_same<T, double>) {
    return 0x1.fffffffffffffp1023;
  } else if constexpr (is_same<T, float>) {
    return 0x1.fffffep127F;
  } else if constexpr (is_same<T, bfloat16>) {
    return 0x1.fep127F;
  } else if constexpr (is_same<T, float16>) {
    return 65504.0F;
  } else if constexpr (is_8_bit_float<T>) {
    return is_same<T, float8_e4m3> ? 448.0F : 57344.0F;
  } else {
    return static_cast<T>(~0ULL >> (64 - 8 * sizeof(T) + is_signed_integer<T>));
  }
}

template <class To, class From>
CUEMBED_HD To saturate_to_integer(From x) {
  constexpr To high = largest_finite<To>();
  constexpr auto low = static_cast<To>(~high);
  if constexpr (is_any_float<From>) {
    // `high` may round up to a power of two, and then everything below that fits.
    if (x >= static_cast<From>(high)) return high;
    if (x <= static_cast<From>(low)) return low;
    return x == x ? static_cast<To>(::rint(x)) : To{0};
  } else {
    constexpr auto most = static_cast<unsigned long long>(high);
    if (x > From{0}) return static_cast<unsigned long long>(x) > most ? high : static_cast<To>(x);
    return static_cast<long long>(x) < static_cast<long long>(low) ? low : static_cast<To>(x);
  }
}

}  // namespace detail

/// The finite `To` that is nearest to x, ties to even: also where `To` is an integer, and for an
/// infinite x. NaN stays NaN, or becomes the integer 0.
template <class To, class From>
CUEMBED_HD To saturate_cast(From x) {
  static_assert(!detail::is_same<To, bool>, "cast<bool> cannot overflow");
  if constexpr (detail::is_foreign<From>) {
    return saturate_cast<To>(cast<detail::OwnFormat<From>>(x));
  } else if constexpr (detail::is_foreign<To>) {
    return cast<To>(saturate_cast<detail::OwnFormat<To>>(x));
  } else if constexpr (detail::is_small_float<From>) {
    return saturate_cast<To>(detail::widen(x));
  } else if constexpr (detail::is_any_integer<To>) {
    return detail::saturate_to_integer<To>(x);
  } else if constexpr (detail::is_8_bit_float<To> && detail::is_same<From, float>) {
    return {detail::saturated_bits<To>(x)};
  } else {
    using Common = decltype(x + detail::largest_finite<To>());
    constexpr Common limit = detail::largest_finite<To>();
    if (static_cast<Common>(x) > limit) return cast<To>(limit);
    return static_cast<Common>(x) < -limit ? cast<To>(-limit) : cast<To>(x);
  }
}

template <class To, class From, int N>
CUEMBED_HD vec<To, N> saturate_cast(const vec<From, N>& v) {
#if CUEMBED_FP8_INSTRUCTIONS
  if constexpr (detail::is_8_bit_float<To> && detail::is_same<detail::Wide<From>, float> &&
                N % 2 == 0) {
    const vec<float, N> wide = cast<float>(v);
    vec<unsigned short, N / 2> pairs;
    CUEMBED_UNROLL
    for (int i = 0; i < N / 2; ++i) {
      pairs[i] = detail::saturated_pair<To>(wide[2 * i], wide[2 * i + 1]);
    }
    return detail::from_pairs<To>(pairs);
  } else
#endif
  {
    vec<To, N> result;
    CUEMBED_UNROLL
    for (int i = 0; i < N; ++i) result[i] = saturate_cast<To>(v[i]);
    return result;
  }
}

}  // namespace cuembed

// A short vector that lives in registers.
#pragma once

#include "cuembed/detail/vec/types.hpp"

namespace cuembed {
namespace detail {

using ByteCount = decltype(sizeof(0));

/// The widest memory access, at most 16 bytes, that divides `bytes`.
CUEMBED_HD constexpr ByteCount widest_access(ByteCount bytes) {
  const ByteCount bounded = bytes | 16U;
  return bounded & (~bounded + 1U);
}

/// Functions in this namespace are found only by argument-dependent lookup on a `vec`.
namespace by_argument {
struct Tag;
}

}  // namespace detail

/// N numbers of type T, with no padding. `vec<T, N>{}` is all zeros.
template <class T, int N, class = detail::by_argument::Tag>
struct alignas(detail::widest_access(sizeof(T) * N)) vec {
  using value_type = T;

  T values[N];

  CUEMBED_HD T& operator[](int i) { return values[i]; }
  CUEMBED_HD const T& operator[](int i) const { return values[i]; }

  CUEMBED_HD static constexpr int size() { return N; }
  CUEMBED_HD T* begin() { return values; }
  CUEMBED_HD const T* begin() const { return values; }
  CUEMBED_HD T* end() { return values + N; }
  CUEMBED_HD const T* end() const { return values + N; }

  CUEMBED_HD static vec filled(T value) {
    vec result;
    CUEMBED_UNROLL
    for (int i = 0; i < N; ++i) result[i] = value;
    return result;
  }

  /// The vector of `f(values[i], others[i]...)`.
  CUEMBED_CALLS_EITHER_SIDE
  template <class F, class... U>
  CUEMBED_HD auto map(F f, const vec<U, N>&... others) const {
    vec<typename detail::Unqualified<decltype(f(values[0], others[0]...))>::type, N> result;
    CUEMBED_UNROLL
    for (int i = 0; i < N; ++i) result[i] = f(values[i], others[i]...);
    return result;
  }
};

/// `vec{1.0F, 2.0F}` is a `vec<float, 2>`.
template <class T, class... Rest, detail::EnableIf<(detail::is_same<T, Rest> && ...)> = 0>
#if defined(__HIPCC__)
__host__ __device__
#endif
vec(T, Rest...) -> vec<T, 1 + sizeof...(Rest)>;

}  // namespace cuembed

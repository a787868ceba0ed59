// From a vector to one number, first element to last. `sum` is in essentials.hpp.
#pragma once

#include "cuembed/detail/vec/math.hpp"

namespace cuembed {

/// `f(f(v[0], v[1]), v[2])` and so on, in the type that `f` returns.
CUEMBED_CALLS_EITHER_SIDE
template <class F, class T, int N>
CUEMBED_HD auto reduce(F f, const vec<T, N>& v) {
  auto result = cast<typename detail::Unqualified<decltype(f(v[0], v[0]))>::type>(v[0]);
  CUEMBED_UNROLL
  for (int i = 1; i < N; ++i) result = f(result, v[i]);
  return result;
}

/// In the type that `sum` gives.
template <class T, int N>
CUEMBED_HD detail::Total<T> product(const vec<T, N>& v) {
  return cuembed::reduce(detail::elementwise::Multiply{}, cast<detail::Total<T>>(v));
}

/// The least element that is not NaN, if there is one.
template <class T, int N>
CUEMBED_HD T min(const vec<T, N>& v) {
  return cast<T>(cuembed::reduce(detail::elementwise::Lesser{}, cast<detail::Wide<T>>(v)));
}

template <class T, int N>
CUEMBED_HD T max(const vec<T, N>& v) {
  return cast<T>(cuembed::reduce(detail::elementwise::Greater{}, cast<detail::Wide<T>>(v)));
}

/// Whether any element is not zero. `sum` counts the true ones of a mask.
template <class T, int N>
CUEMBED_HD bool any_of(const vec<T, N>& v) {
  return cuembed::reduce([](bool a, bool b) { return a || b; }, cast<bool>(v));
}

template <class T, int N>
CUEMBED_HD bool all_of(const vec<T, N>& v) {
  return cuembed::reduce([](bool a, bool b) { return a && b; }, cast<bool>(v));
}

/// The sum of the products, all in the type that `sum` gives for the operands' `promote_t`.
template <class A, class B, detail::elementwise::IfOperands<A, B> = 0>
CUEMBED_HD auto dot(const A& a, const B& b) {
  using detail::elementwise::spread;
  using Total = detail::Total<promote_t<A, B>>;
  constexpr int n = detail::elementwise::Shape<A, B>::length;
#if CUEMBED_SM >= 610
  if constexpr (n % 4 == 0 && detail::is_same<A, B> &&
                detail::is_one_of<A, vec<signed char, n>, vec<unsigned char, n>>) {
    using Word = detail::Conditional<detail::is_same<A, vec<signed char, n>>, int, unsigned>;
    const auto x = detail::bit_cast<vec<Word, n / 4>>(a);
    const auto y = detail::bit_cast<vec<Word, n / 4>>(b);
    Word total = 0;
    CUEMBED_UNROLL
    for (int i = 0; i < n / 4; ++i) total = __dp4a(x[i], y[i], total);
    return static_cast<Total>(total);
  } else
#endif
  {
    const vec<Total, n> x = spread<Total, n>(a);
    const vec<Total, n> y = spread<Total, n>(b);
    Total total = x[0] * y[0];
    CUEMBED_UNROLL
    for (int i = 1; i < n; ++i) total += x[i] * y[i];
    return total;
  }
}

/// The Euclidean length, in float unless T is double. The squares must fit that type.
template <class T, int N>
CUEMBED_HD auto magnitude(const vec<T, N>& v) {
  const auto real = cast<detail::Conditional<detail::is_same<T, double>, double, float>>(v);
  return ::sqrt(cuembed::dot(real, real));
}

}  // namespace cuembed

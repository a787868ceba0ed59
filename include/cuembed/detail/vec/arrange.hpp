// Making vectors, choosing among their elements, and visiting them.
#pragma once

#include "cuembed/detail/vec/operators.hpp"

namespace cuembed {

/// 0, 1, ..., N - 1.
template <class T, int N>
CUEMBED_HD vec<T, N> range() {
  vec<T, N> result;
  CUEMBED_UNROLL
  for (int i = 0; i < N; ++i) result[i] = cast<T>(i);
  return result;
}

namespace detail::by_argument {

/// The vector of `f(v[i], others[i]...)`. Call it unqualified: a `cuembed::map` would make
/// `map<K, V>` ambiguous in a program that uses both our namespace and `std`.
template <class F, class T, int N, class... U>
CUEMBED_HD auto map(F f, const vec<T, N>& v, const vec<U, N>&... others) {
  return v.map(f, others...);
}

}  // namespace detail::by_argument

/// Calls `f(v[i], others[i]...)` for each i in order. `f` may change the elements of `v`.
CUEMBED_CALLS_EITHER_SIDE
template <class F, class T, int N, class... U>
CUEMBED_HD void for_each(F f, vec<T, N>& v, const vec<U, N>&... others) {
  CUEMBED_UNROLL
  for (int i = 0; i < N; ++i) f(v[i], others[i]...);
}

CUEMBED_CALLS_EITHER_SIDE
template <class F, class T, int N, class... U>
CUEMBED_HD void for_each(F f, const vec<T, N>& v, const vec<U, N>&... others) {
  CUEMBED_UNROLL
  for (int i = 0; i < N; ++i) f(v[i], others[i]...);
}

/// `a` where `condition` is not zero and `b` elsewhere, in `promote_t<A, B>`.
template <class C, class A, class B, detail::elementwise::IfOperands<C, A, B> = 0>
CUEMBED_HD auto where(const C& condition, const A& a, const B& b) {
  using T = promote_t<A, B>;
  using Shape = detail::elementwise::Shape<C, A, B>;
  using detail::elementwise::spread;
  constexpr int n = Shape::length;
  const auto choose = [](bool holds, T x, T y) { return holds ? x : y; };
  return Shape::of(spread<bool, n>(condition).map(choose, spread<T, n>(a), spread<T, n>(b)));
}

/// The elements at these indices, in this order: `pick<2, 1, 0>(v)` reverses three.
template <int... Indices, class T, int N>
CUEMBED_HD vec<T, sizeof...(Indices)> pick(const vec<T, N>& v) {
  static_assert(((Indices >= 0 && Indices < N) && ...), "an index lies outside the vector");
  return {{v[Indices]...}};
}

/// `Count` elements from `First` on.
template <int First, int Count, class T, int N>
CUEMBED_HD vec<T, Count> slice(const vec<T, N>& v) {
  static_assert(First >= 0 && First + Count <= N, "the slice lies outside the vector");
  vec<T, Count> result;
  CUEMBED_UNROLL
  for (int i = 0; i < Count; ++i) result[i] = v[First + i];
  return result;
}

/// The elements of these vectors and numbers, one after another, in their `promote_t`.
template <class... A, detail::EnableIf<(detail::elementwise::Operand<A>::is_valid && ...)> = 0>
CUEMBED_HD auto concat(const A&... operands) {
  using T = promote_t<A...>;
  using detail::elementwise::Shape;
  vec<T, (Shape<A>::length + ...)> result;
  int next = 0;
  const auto append = [&](T x) { result[next++] = x; };
  (cuembed::for_each(append, detail::elementwise::spread<T, Shape<A>::length>(operands)), ...);
  return result;
}

template <class A, class B>
CUEMBED_HD auto cross(const vec<A, 3>& a, const vec<B, 3>& b) {
  using Total = detail::Total<promote_t<A, B>>;
  const vec<Total, 3> x = cast<Total>(a);
  const vec<Total, 3> y = cast<Total>(b);
  return cast<promote_t<A, B>>(pick<1, 2, 0>(x) * pick<2, 0, 1>(y) -
                               pick<2, 0, 1>(x) * pick<1, 2, 0>(y));
}

}  // namespace cuembed

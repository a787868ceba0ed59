// What the operators and functions accept, and the one type and length that it is brought to.
#pragma once

#include "cuembed/detail/vec/cast.hpp"

namespace cuembed {

/// A number that takes the other operands' type: `halves * constant(0.5)` stays in float16. Beside
/// integers, a fractional one gives float.
template <class T>
struct constant {
  T value;

  CUEMBED_HD constexpr explicit constant(T number) : value(number) {}
};

namespace detail::elementwise {

template <class A, class B>
CUEMBED_HD constexpr auto promote() {
  if constexpr (is_same<A, B> || is_same<B, bool>) {
    return Is<A>{};
  } else if constexpr (is_same<A, bool>) {
    return Is<B>{};
  } else if constexpr (is_any_float<A> != is_any_float<B>) {
    return Choice<is_any_float<A>, A, B>{};
  } else if constexpr (sizeof(A) != sizeof(B)) {
    return Choice<(sizeof(A) > sizeof(B)), A, B>{};
  } else if constexpr (is_any_float<A>) {
    return Choice<sizeof(A) == 1, float16, float>{};
  } else if constexpr (is_signed_integer<A> != is_signed_integer<B>) {
    return Choice<is_signed_integer<A>, B, A>{};
  } else {
    // Two names for one range, such as long and long long.
    return Choice<is_one_of<A, char, long, unsigned long>, B, A>{};
  }
}

template <class First, class... Rest>
struct Promoted : Is<First> {};
template <class T>
struct Promoted<constant<T>> : Is<T> {};
template <class A, class B, class C, class... Rest>
struct Promoted<A, B, C, Rest...> : Promoted<typename Promoted<A, B>::type, C, Rest...> {};
template <class A, class B>
struct Promoted<A, B> : Is<typename decltype(promote<A, B>())::type> {};
template <class A, class B>
struct Promoted<A, constant<B>>
    : Promoted<A, Conditional<is_any_float<A> || (is_any_integer<A> && !is_any_float<B>), A,
                              Conditional<is_any_float<B>, float, B>>> {};
template <class A, class B>
struct Promoted<constant<A>, B> : Promoted<B, constant<A>> {};
template <class A, class B>
struct Promoted<constant<A>, constant<B>> : Promoted<A, B> {};
template <class A, class B, class C>
struct Promoted<constant<A>, constant<B>, C>
    : Promoted<C, constant<typename Promoted<A, B>::type>> {};

/// A scalar has length 0.
template <class T>
struct Operand {
  using Element = OwnFormat<T>;
  static constexpr int length = 0;
  static constexpr bool is_valid = is_element<Element>;
  static constexpr bool is_ours = is_small_float<T>;
};

template <class T>
struct Operand<constant<T>> {
  using Element = constant<OwnFormat<T>>;
  static constexpr int length = 0;
  static constexpr bool is_valid = Operand<T>::is_valid;
  static constexpr bool is_ours = false;
};

template <class T, int N>
struct Operand<vec<T, N>> {
  using Element = OwnFormat<T>;
  static constexpr int length = N;
  static constexpr bool is_valid = is_element<Element>;
  static constexpr bool is_ours = true;
};

/// Admits numbers and vectors, at least one of them ours, so that no other call is taken over.
template <class... A>
using IfOperands = EnableIf<(Operand<A>::is_valid && ...) && (Operand<A>::is_ours || ...)>;

template <class... A>
using Common = typename Promoted<typename Operand<A>::Element...>::type;

template <class... A>
CUEMBED_HD constexpr int longest() {
  int length = 0;
  ((length = Operand<A>::length > length ? Operand<A>::length : length), ...);
  return length;
}

/// The operand as N numbers of type T.
template <class T, int N, class A>
CUEMBED_HD vec<T, N> spread(const A& number) {
  return vec<T, N>::filled(cast<T>(number));
}

template <class T, int N, class A>
CUEMBED_HD vec<T, N> spread(const constant<A>& number) {
  return spread<T, N>(number.value);
}

template <class T, int N, class A, int M>
CUEMBED_HD vec<T, N> spread(const vec<A, M>& v) {
  static_assert(M == N || M == 1, "the vectors differ in length");
  if constexpr (M == N) {
    return cast<T>(v);
  } else {
    return spread<T, N>(v[0]);
  }
}

/// The length to compute at, and the result in the operands' shape: a scalar if all were.
template <class... A>
struct Shape {
  static constexpr bool is_scalar = longest<A...>() == 0;
  static constexpr int length = is_scalar ? 1 : longest<A...>();

  template <class T>
  CUEMBED_HD static auto of(const vec<T, length>& result) {
    if constexpr (is_scalar) {
      return result[0];
    } else {
      return result;
    }
  }
};

}  // namespace detail::elementwise

/// The element type of an operation on these operands, each a number, a `vec` or a `constant`.
///
/// Equal types stay. bool yields to the integers, and they yield to every float. Otherwise the
/// larger type wins. Of two of one size, the unsigned integer wins, float16 and bfloat16 give
/// float, and the two 8-bit floats give float16.
template <class... Operands>
using promote_t = detail::elementwise::Common<Operands...>;

}  // namespace cuembed

// The operators. Each works element by element on vectors of one length, in the type that
// `promote_t` names. A scalar, or a vector of length 1, stands for as many copies as are needed.
// They also serve single `float16`s and the other small floats.
#pragma once

#include "cuembed/detail/vec/elementwise.hpp"

namespace cuembed {
namespace detail::elementwise {

// Not generic lambdas, which NVRTC takes for host functions.
struct Divide {
  template <class T>
  CUEMBED_HD auto operator()(T a, T b) const {
    return a / b;
  }
};

struct BitAnd {
  template <class T>
  CUEMBED_HD auto operator()(T a, T b) const {
    return a & b;
  }
};

struct BitOr {
  template <class T>
  CUEMBED_HD auto operator()(T a, T b) const {
    return a | b;
  }
};

struct BitXor {
  template <class T>
  CUEMBED_HD auto operator()(T a, T b) const {
    return a ^ b;
  }
};

struct ShiftLeft {
  template <class T>
  CUEMBED_HD auto operator()(T a, T b) const {
    return a << b;
  }
};

struct ShiftRight {
  template <class T>
  CUEMBED_HD auto operator()(T a, T b) const {
    return a >> b;
  }
};

struct Remainder {
  template <class T>
  CUEMBED_HD auto operator()(T a, T b) const {
    if constexpr (is_any_float<T>) {
      return ::fmod(a, b);
    } else {
      return a % b;
    }
  }
};

struct Complement {
  CUEMBED_HD bool operator()(bool x) const { return !x; }
  template <class T>
  CUEMBED_HD auto operator()(T x) const {
    return ~x;
  }
};

template <class T>
struct Target : Is<T> {};
template <class T, int N>
struct Target<vec<T, N>> : Is<T> {};

}  // namespace detail::elementwise

// Defines `a op b`, and `a op= b`, which converts the result to the type of `a`.
#define CUEMBED_OPERATOR(op, Operation)                                      \
  template <class A, class B, detail::elementwise::IfOperands<A, B> = 0>     \
  CUEMBED_HD auto operator op(const A& a, const B& b) {                      \
    return detail::elementwise::run(detail::elementwise::Operation{}, a, b); \
  }                                                                          \
  template <class A, class B, detail::elementwise::IfOperands<A, B> = 0>     \
  CUEMBED_HD A& operator op## = (A & a, const B& b) {                        \
    return a = cast<typename detail::elementwise::Target<A>::type>(a op b);  \
  }

// clang-format off
CUEMBED_OPERATOR(+, Add)
CUEMBED_OPERATOR(-, Subtract)
CUEMBED_OPERATOR(*, Multiply)
CUEMBED_OPERATOR(/, Divide)
CUEMBED_OPERATOR(%, Remainder)
CUEMBED_OPERATOR(&, BitAnd)
CUEMBED_OPERATOR(|, BitOr)
CUEMBED_OPERATOR(^, BitXor)
CUEMBED_OPERATOR(<<, ShiftLeft)
CUEMBED_OPERATOR(>>, ShiftRight)
// clang-format on

#undef CUEMBED_OPERATOR

template <class A, detail::elementwise::IfOperands<A> = 0>
CUEMBED_HD auto operator+(const A& a) {
  return a;
}

template <class A, detail::elementwise::IfOperands<A> = 0>
CUEMBED_HD auto operator-(const A& a) {
  return detail::elementwise::run(detail::elementwise::Negate{}, a);
}

template <class A, detail::elementwise::IfOperands<A> = 0>
CUEMBED_HD auto operator~(const A& a) {
  return detail::elementwise::run(detail::elementwise::Complement{}, a);
}

// Comparisons and logical operators give bools. `&&` and `||` evaluate both sides.

template <class A, detail::elementwise::IfOperands<A> = 0>
CUEMBED_HD auto operator!(const A& a) {
  return detail::elementwise::run_as<bool>([](bool x) { return !x; }, a);
}

template <class A, class B, detail::elementwise::IfOperands<A, B> = 0>
CUEMBED_HD auto operator&&(const A& a, const B& b) {
  return detail::elementwise::run_as<bool>([](bool x, bool y) { return x && y; }, a, b);
}

template <class A, class B, detail::elementwise::IfOperands<A, B> = 0>
CUEMBED_HD auto operator||(const A& a, const B& b) {
  return detail::elementwise::run_as<bool>([](bool x, bool y) { return x || y; }, a, b);
}

template <class A, class B, detail::elementwise::IfOperands<A, B> = 0>
CUEMBED_HD auto operator==(const A& a, const B& b) {
  return detail::elementwise::run(detail::elementwise::IsEqual{}, a, b);
}

template <class A, class B, detail::elementwise::IfOperands<A, B> = 0>
CUEMBED_HD auto operator!=(const A& a, const B& b) {
  return !(a == b);
}

template <class A, class B, detail::elementwise::IfOperands<A, B> = 0>
CUEMBED_HD auto operator<(const A& a, const B& b) {
  return detail::elementwise::run(detail::elementwise::IsLess{}, a, b);
}

template <class A, class B, detail::elementwise::IfOperands<A, B> = 0>
CUEMBED_HD auto operator<=(const A& a, const B& b) {
  return detail::elementwise::run(detail::elementwise::IsAtMost{}, a, b);
}

template <class A, class B, detail::elementwise::IfOperands<A, B> = 0>
CUEMBED_HD auto operator>(const A& a, const B& b) {
  return b < a;
}

template <class A, class B, detail::elementwise::IfOperands<A, B> = 0>
CUEMBED_HD auto operator>=(const A& a, const B& b) {
  return b <= a;
}

}  // namespace cuembed

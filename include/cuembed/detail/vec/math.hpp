// The math functions, element by element, with operands as for the operators. The small floats go
// through float and are rounded once more.
//
// Each name is also declared for C's and CUDA's function, which it would otherwise hide from code
// inside our namespace.
#pragma once

#include "cuembed/detail/vec/operators.hpp"

namespace cuembed {

// Defines a function as <math.h> has it. Integer operands give floats.
#define CUEMBED_MATH_FUNCTION(name, Result)                                                \
  namespace detail::elementwise {                                                          \
  struct call_##name {                                                                     \
    template <class... T>                                                                  \
    CUEMBED_HD Result operator()(T... x) const {                                           \
      return ::name(x...);                                                                 \
    }                                                                                      \
  };                                                                                       \
  }                                                                                        \
  using ::name;                                                                            \
  template <class... A, detail::elementwise::IfOperands<A...> = 0>                         \
  CUEMBED_HD auto name(const A&... operands) {                                             \
    return detail::elementwise::run_real(detail::elementwise::call_##name{}, operands...); \
  }

CUEMBED_MATH_FUNCTION(exp, auto)
CUEMBED_MATH_FUNCTION(exp2, auto)
CUEMBED_MATH_FUNCTION(expm1, auto)
CUEMBED_MATH_FUNCTION(log, auto)
CUEMBED_MATH_FUNCTION(log2, auto)
CUEMBED_MATH_FUNCTION(log10, auto)
CUEMBED_MATH_FUNCTION(log1p, auto)
CUEMBED_MATH_FUNCTION(pow, auto)
CUEMBED_MATH_FUNCTION(sqrt, auto)
CUEMBED_MATH_FUNCTION(cbrt, auto)
CUEMBED_MATH_FUNCTION(hypot, auto)
CUEMBED_MATH_FUNCTION(sin, auto)
CUEMBED_MATH_FUNCTION(cos, auto)
CUEMBED_MATH_FUNCTION(tan, auto)
CUEMBED_MATH_FUNCTION(asin, auto)
CUEMBED_MATH_FUNCTION(acos, auto)
CUEMBED_MATH_FUNCTION(atan, auto)
CUEMBED_MATH_FUNCTION(atan2, auto)
CUEMBED_MATH_FUNCTION(sinh, auto)
CUEMBED_MATH_FUNCTION(cosh, auto)
CUEMBED_MATH_FUNCTION(tanh, auto)
CUEMBED_MATH_FUNCTION(asinh, auto)
CUEMBED_MATH_FUNCTION(acosh, auto)
CUEMBED_MATH_FUNCTION(atanh, auto)
CUEMBED_MATH_FUNCTION(erf, auto)
CUEMBED_MATH_FUNCTION(erfc, auto)
CUEMBED_MATH_FUNCTION(tgamma, auto)
CUEMBED_MATH_FUNCTION(lgamma, auto)
CUEMBED_MATH_FUNCTION(floor, auto)
CUEMBED_MATH_FUNCTION(ceil, auto)
CUEMBED_MATH_FUNCTION(trunc, auto)
CUEMBED_MATH_FUNCTION(round, auto)
CUEMBED_MATH_FUNCTION(rint, auto)
CUEMBED_MATH_FUNCTION(fmod, auto)
CUEMBED_MATH_FUNCTION(remainder, auto)
CUEMBED_MATH_FUNCTION(copysign, auto)
CUEMBED_MATH_FUNCTION(isnan, bool)
CUEMBED_MATH_FUNCTION(isinf, bool)
CUEMBED_MATH_FUNCTION(isfinite, bool)
CUEMBED_MATH_FUNCTION(signbit, bool)

#if CUEMBED_GPU_COMPILER
using ::exp10;
using ::max;
using ::min;
using ::rsqrt;
#endif
using ::abs;
using ::fma;

#undef CUEMBED_MATH_FUNCTION

namespace detail::elementwise {

struct Exp10 {
  template <class T>
  CUEMBED_HD T operator()(T x) const {
#if CUEMBED_SM > 0
    return ::exp10(x);
#else
    return ::pow(T{10}, x);
#endif
  }
};

struct Rsqrt {
  template <class T>
  CUEMBED_HD T operator()(T x) const {
#if CUEMBED_SM > 0
    return ::rsqrt(x);
#else
    return 1 / ::sqrt(x);
#endif
  }
};

}  // namespace detail::elementwise

template <class A, detail::elementwise::IfOperands<A> = 0>
CUEMBED_HD auto exp10(const A& a) {
  return detail::elementwise::run_real(detail::elementwise::Exp10{}, a);
}

/// `1 / sqrt(a)`.
template <class A, detail::elementwise::IfOperands<A> = 0>
CUEMBED_HD auto rsqrt(const A& a) {
  return detail::elementwise::run_real(detail::elementwise::Rsqrt{}, a);
}

/// `1 / a`.
template <class A, detail::elementwise::IfOperands<A> = 0>
CUEMBED_HD auto rcp(const A& a) {
  return detail::elementwise::run_real(detail::elementwise::Divide{}, constant(1), a);
}

// From here on, integers stay integers.

template <class A, detail::elementwise::IfOperands<A> = 0>
CUEMBED_HD auto abs(const A& a) {
  return detail::elementwise::run(detail::elementwise::Absolute{}, a);
}

/// A NaN loses to any number, here and in `max`.
template <class A, class B, detail::elementwise::IfOperands<A, B> = 0>
CUEMBED_HD auto min(const A& a, const B& b) {
  return detail::elementwise::run(detail::elementwise::Lesser{}, a, b);
}

template <class A, class B, detail::elementwise::IfOperands<A, B> = 0>
CUEMBED_HD auto max(const A& a, const B& b) {
  return detail::elementwise::run(detail::elementwise::Greater{}, a, b);
}

/// `min(max(a, low), high)`, so a NaN gives `low`.
template <class A, class B, class C, detail::elementwise::IfOperands<A, B, C> = 0>
CUEMBED_HD auto clamp(const A& a, const B& low, const C& high) {
  using T = promote_t<A, B, C>;
  using detail::elementwise::run_as;
  return run_as<T>(detail::elementwise::Lesser{}, run_as<T>(detail::elementwise::Greater{}, a, low),
                   high);
}

template <class A, class B, class C, detail::elementwise::IfOperands<A, B, C> = 0>
CUEMBED_HD auto fma(const A& a, const B& b, const C& c) {
  using T = promote_t<A, B, C>;
  using Shape = detail::elementwise::Shape<A, B, C>;
  using detail::elementwise::spread;
  constexpr int n = Shape::length;
  return Shape::of(cuembed::fma(spread<T, n>(a), spread<T, n>(b), spread<T, n>(c)));
}

// For operands of one type, the templates of <algorithm> would be preferred to those above.

template <class T, int N>
CUEMBED_HD auto min(const vec<T, N>& a, const vec<T, N>& b) {
  return detail::elementwise::run(detail::elementwise::Lesser{}, a, b);
}

template <class T, int N>
CUEMBED_HD auto max(const vec<T, N>& a, const vec<T, N>& b) {
  return detail::elementwise::run(detail::elementwise::Greater{}, a, b);
}

template <class T, int N>
CUEMBED_HD auto clamp(const vec<T, N>& a, const vec<T, N>& low, const vec<T, N>& high) {
  return cuembed::min(cuembed::max(a, low), high);
}

}  // namespace cuembed

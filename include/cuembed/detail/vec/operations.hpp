// The operations that a GPU may have a packed instruction for, as they act on single numbers.
#pragma once

#if !defined(__CUDACC_RTC__)
#include <math.h>
#endif

#include "cuembed/detail/vec/types.hpp"

namespace cuembed::detail::elementwise {

struct Add {
  template <class T>
  CUEMBED_HD auto operator()(T a, T b) const {
    return a + b;
  }
};

struct Subtract {
  template <class T>
  CUEMBED_HD auto operator()(T a, T b) const {
    return a - b;
  }
};

struct Multiply {
  template <class T>
  CUEMBED_HD auto operator()(T a, T b) const {
    // C++ would multiply these as ints, which can overflow.
    return static_cast<Conditional<is_same<T, unsigned short>, unsigned, T>>(a) * b;
  }
};

struct Negate {
  template <class T>
  CUEMBED_HD auto operator()(T x) const {
    return -x;
  }
};

struct Absolute {
  template <class T>
  CUEMBED_HD auto operator()(T x) const {
    if constexpr (is_any_float<T>) {
      return ::fabs(x);
    } else if constexpr (is_signed_integer<T>) {
      return x < 0 ? -x : x;
    } else {
      return x;
    }
  }
};

/// A NaN loses to any number. The host's `fmin` would let a signalling one win.
struct Lesser {
  template <class T>
  CUEMBED_HD T operator()(T a, T b) const {
    if constexpr (CUEMBED_SM > 0 && is_any_float<T>) {
      return ::fmin(a, b);
    } else {
      return a < b || b != b ? a : b;
    }
  }
};

struct Greater {
  template <class T>
  CUEMBED_HD T operator()(T a, T b) const {
    if constexpr (CUEMBED_SM > 0 && is_any_float<T>) {
      return ::fmax(a, b);
    } else {
      return a > b || b != b ? a : b;
    }
  }
};

struct IsEqual {
  template <class T>
  CUEMBED_HD bool operator()(T a, T b) const {
    return a == b;
  }
};

struct IsLess {
  template <class T>
  CUEMBED_HD bool operator()(T a, T b) const {
    return a < b;
  }
};

struct IsAtMost {
  template <class T>
  CUEMBED_HD bool operator()(T a, T b) const {
    return a <= b;
  }
};

struct FastExp2 {
  CUEMBED_HD double operator()(double x) const { return ::exp2(x); }
  CUEMBED_HD float operator()(float x) const {
#if CUEMBED_SM > 0
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return ::exp2f(x);
#endif
  }
};

struct FastTanh {
  CUEMBED_HD double operator()(double x) const { return ::tanh(x); }
  CUEMBED_HD float operator()(float x) const {
#if CUEMBED_SM >= 750
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return ::tanhf(x);
#endif
  }
};

}  // namespace cuembed::detail::elementwise

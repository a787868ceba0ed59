// What a built-in optimizer rule is made of. Each is a struct in rules/, listed in registry.hpp:
//
//   name                  as Python and checkpoints spell it
//   hyperparameters(f)    calls `f(name, member)` for each member in order, or
//                         `f(name, member, limit)` if it must stay below a limit
//   state(declare)        declares its arrays: those `per_element`, then at most one `per_row`
//   Formula<Real>         its arithmetic, made once for each step from `(rule, lr, step number)`
//
// A formula derives from `Keeps`, and has `operator()(weight, grad, state)`. That is called for
// each element of each named row, with the gradient summed over the row's duplicates. `state` has
// the element's numbers, and after them the row's.
//
// A rule with row state sees the whole row first: `update_row(state, mean_square)` returns the
// row's new state, given the mean square of its gradient.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "cuembed/vec.hpp"

namespace cuembed {

/// One array of a rule's state. It holds floats.
struct StateArray {
  const char* name;
  /// Otherwise it has a number for each element.
  bool is_per_row;
  double initial_value;
};

namespace detail {

inline StateArray per_element(const char* name, double initial = 0) {
  return {name, false, initial};
}
inline StateArray per_row(const char* name, double initial = 0) { return {name, true, initial}; }

/// The base of a formula that keeps `planes` numbers for each element, and perhaps one for each
/// row.
template <int planes, bool row_state = false>
struct Keeps {
  static constexpr int state_size = planes;
  static constexpr bool has_row_state = row_state;
  /// With this, `scaled_step(row_state)` takes the place of `operator()` whenever the rule declares
  /// no state for each element.
  static constexpr bool has_scaled_step = false;

  /// `update_row` is given the mean square of `grad + row_decay() * weight`.
  CUEMBED_HD static float row_decay() { return 0; }
};

/// Returns `kept * weight - change`. If `change` is a product too, the GPU's compiler may fuse
/// either one with the subtraction, and would choose differently from kernel to kernel.
template <class Real>
CUEMBED_HD Real scaled_minus(Real kept, Real weight, Real change) {
#if defined(__CUDA_ARCH__)
  return ::fma(kept, weight, -change);
#else
  return kept * weight - change;
#endif
}

/// An update that scales the weight and subtracts a multiple of the gradient. The GPU has a faster
/// path for these.
template <class Real>
struct ScaledStep {
  Real kept;
  Real scale;

  CUEMBED_HD void operator()(Real& weight, Real grad, Real* /*state*/) const {
    weight = scaled_minus(kept, weight, scale * grad);
  }
};

// On the GPU, the float forms of these two are within 2 units in the last place, and take a tenth
// of the instructions of the exact ones.

template <class Real>
CUEMBED_HD Real quick_sqrt(Real x) {
#if defined(__CUDA_ARCH__)
  if constexpr (std::is_same_v<Real, float>) {
    asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }
#endif
  return std::sqrt(x);
}

/// Gives zero for a dividend of zero, whatever the divisor.
template <class Real>
CUEMBED_HD Real quick_divide(Real dividend, Real divisor) {
#if defined(__CUDA_ARCH__)
  if constexpr (std::is_same_v<Real, float>) {
    float quotient = 0;
    asm("div.full.f32 %0, %1, %2;" : "=f"(quotient) : "f"(dividend), "f"(divisor));
    return dividend == 0 ? 0 : quotient;
  }
#endif
  return dividend == 0 ? 0 : dividend / divisor;
}

/// Returns `dividend / (sqrt(square) + eps)`, or zero for a dividend of zero.
template <class Real>
CUEMBED_HD Real over_root(Real dividend, Real square, Real eps) {
#if defined(__CUDA_ARCH__)
  if constexpr (std::is_same_v<Real, float>)
    return quick_divide(dividend, quick_sqrt(square) + eps);
#endif
  return dividend == 0 ? 0 : dividend / (std::sqrt(square) + eps);
}

/// It selects, so that an infinite weight does not become NaN through a decay of zero.
template <class Real>
CUEMBED_HD Real with_decay(Real grad, Real decay, Real weight) {
  return decay != 0 ? grad + decay * weight : grad;
}

}  // namespace detail
}  // namespace cuembed

// The optimizers' rules. In the formulas g is a row's gradient, with its duplicates summed.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "cuembed/detail/base/errors.hpp"
#include "cuembed/vec.hpp"

namespace cuembed {

/// As torch.optim.SGD: g += weight_decay * w; b = momentum * b + g; w -= lr * b.
/// Without momentum it keeps no state.
struct Sgd {
  double momentum = 0;
  double weight_decay = 0;
};

/// As torch.optim.Adagrad: s += g^2; w -= lr * g / (sqrt(s) + eps).
struct Adagrad {
  double eps = 1e-10;
};

/// As FBGEMM's: the same with one s for each row, which takes the mean of the row's g^2.
struct RowwiseAdagrad {
  double eps = 1e-8;
};

/// As torch.optim.SparseAdam, after w *= 1 - lr * decoupled_decay:
/// m += (1 - beta1) (g - m); v += (1 - beta2) (g^2 - v);
/// w -= lr * sqrt(1 - beta2^step) / (1 - beta1^step) * m / (sqrt(v) + eps).
struct Adam {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double decoupled_decay = 0;
};

/// What a rule is told of the update in progress.
template <class Real>
struct Step {
  Real lr;
  /// From 1.
  std::int64_t number;
};

namespace detail {

/// A step, and what a rule derives from it once for all rows.
template <class Real>
struct RatedStep : Step<Real> {
  Real rate;
};

/// `dividend / (sqrt(square) + eps)`, or zero for a dividend of zero. On the GPU the float form is
/// within 4 units in the last place, and a tenth as long as the exact one.
template <class Real>
CUEMBED_HD Real over_root(Real dividend, Real square, Real eps) {
#if defined(__CUDA_ARCH__)
  if constexpr (std::is_same_v<Real, float>) {
    float result = 0;
    asm("sqrt.approx.f32 %0, %1;" : "=f"(result) : "f"(square));
    asm("div.full.f32 %0, %1, %2;" : "=f"(result) : "f"(dividend), "f"(result + eps));
    return dividend == 0 ? 0 : result;
  }
#endif
  return dividend == 0 ? 0 : dividend / (std::sqrt(square) + eps);
}

// The engines see a rule through `planes()`, `is_rowwise()`, `rate(lr, step)` and `visit`, which
// hands `f` the count of planes as a constant and a functor for one element.

template <int count>
using Planes = std::integral_constant<int, count>;

template <class Functor>
struct OwnRule {
  Functor functor;

  CUEMBED_HD static int planes() { return Functor::state_size; }
  CUEMBED_HD static bool is_rowwise() { return false; }
  CUEMBED_HD static double rate(double lr, std::int64_t /*step*/) { return lr; }

  template <class Real, class F>
  CUEMBED_HD void visit(const RatedStep<Real>& step, Real /*row_state*/, const F& f) const {
    f(Planes<Functor::state_size>{}, [&](Real& weight, Real grad, Real* state) {
      functor(weight, grad, state, Step<Real>(step));
    });
  }
};

template <class Real>
struct Descent {
  Real kept;
  Real scale;

  CUEMBED_HD void operator()(Real& weight, Real grad, Real* /*state*/) const {
    weight = kept * weight - scale * grad;
  }
};

/// The four of them behind a uniform branch, so that they share their kernels.
template <class Real>
struct BuiltInRule {
  enum class Kind : std::uint8_t { sgd, momentum, adagrad, rowwise_adagrad, adam };

  Kind kind;
  Real decay = 0;
  Real eps = 0;
  Real momentum = 0;
  Real mean_gain = 0;
  Real square_gain = 0;
  double beta1 = 0;
  double beta2 = 0;

  CUEMBED_HD int planes() const {
    if (kind == Kind::adam) return 2;
    return kind == Kind::momentum || kind == Kind::adagrad ? 1 : 0;
  }
  CUEMBED_HD bool is_rowwise() const { return kind == Kind::rowwise_adagrad; }

  CUEMBED_HD double rate(double lr, std::int64_t step) const {
    if (kind != Kind::adam) return lr;
    const auto number = static_cast<double>(step);
    return lr * std::sqrt(1 - std::pow(beta2, number)) / (1 - std::pow(beta1, number));
  }

  /// The rules that keep no plane.
  CUEMBED_HD Descent<Real> descent(const RatedStep<Real>& step, Real row_state) const {
    if (!is_rowwise()) return {1 - step.rate * decay, step.rate};
    // With no eps, a row whose squares are all zero has nothing to scale.
    return {1, over_root<Real>(row_state + eps != 0 ? step.rate : 0, row_state, eps)};
  }

  template <class F>
  CUEMBED_HD void visit(const RatedStep<Real>& step, Real row_state, const F& f) const {
    const Real rate = step.rate;
    if (planes() == 0) {
      f(Planes<0>{}, descent(step, row_state));
    } else if (kind == Kind::momentum) {
      f(Planes<1>{}, [&](Real& w, Real g, Real* state) {
        // A select, so that an infinite weight does not become NaN through a decay of zero.
        state[0] = momentum * state[0] + (decay != 0 ? g + decay * w : g);
        w -= rate * state[0];
      });
    } else if (kind == Kind::adagrad) {
      f(Planes<1>{}, [&](Real& w, Real g, Real* state) {
        state[0] += g * g;
        w -= rate * over_root(g, state[0], eps);
      });
    } else {
      const Real kept = 1 - step.lr * decay;
      f(Planes<2>{}, [&](Real& w, Real g, Real* state) {
        state[0] += mean_gain * (g - state[0]);
        state[1] += square_gain * (g * g - state[1]);
        w = kept * w - rate * over_root(state[0], state[1], eps);
      });
    }
  }
};

template <class Real, class Rule>
auto rule_for(const Rule& rule) {
  using BuiltIn = BuiltInRule<Real>;
  using Kind = typename BuiltIn::Kind;
  [[maybe_unused]] const auto checked = [](const char* name, double value,
                                           double limit = INFINITY) {
    require(value >= 0 && value < limit, Operation::step, name, " is ", value,
            ", expected 0 or more and below ", limit);
    return static_cast<Real>(value);
  };
  if constexpr (std::is_same_v<Rule, Sgd>) {
    return BuiltIn{rule.momentum != 0 ? Kind::momentum : Kind::sgd,
                   checked("weight_decay", rule.weight_decay), 0,
                   checked("momentum", rule.momentum)};
  } else if constexpr (std::is_same_v<Rule, Adagrad>) {
    return BuiltIn{Kind::adagrad, 0, checked("eps", rule.eps)};
  } else if constexpr (std::is_same_v<Rule, RowwiseAdagrad>) {
    return BuiltIn{Kind::rowwise_adagrad, 0, checked("eps", rule.eps)};
  } else if constexpr (std::is_same_v<Rule, Adam>) {
    checked("beta1", rule.beta1, 1);
    checked("beta2", rule.beta2, 1);
    return BuiltIn{Kind::adam,
                   checked("decoupled_decay", rule.decoupled_decay),
                   checked("eps", rule.eps),
                   0,
                   static_cast<Real>(1 - rule.beta1),
                   static_cast<Real>(1 - rule.beta2),
                   rule.beta1,
                   rule.beta2};
  } else {
    return OwnRule<Rule>{rule};
  }
}

/// An `Optimizer` with its rule as the engines see it.
template <class Rule>
struct Update {
  Rule rule;
  float* state;
  const double* lr;
  std::int64_t* step_count;
  const std::int64_t* seed;
};

}  // namespace detail
}  // namespace cuembed

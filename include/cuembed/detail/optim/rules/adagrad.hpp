#pragma once

#include "cuembed/detail/optim/rule.hpp"

namespace cuembed {

/// As torch.optim.Adagrad: g += weight_decay * w; s += g^2; w -= lr * g / (sqrt(s) + eps).
struct Adagrad {
  double eps = 1e-10;
  double weight_decay = 0;
  /// What s starts as.
  double initial_accumulator_value = 0;

  static constexpr const char* name = "Adagrad";

  template <class F>
  void hyperparameters(const F& f) {
    f("eps", eps);
    f("weight_decay", weight_decay);
    f("initial_accumulator_value", initial_accumulator_value);
  }

  template <class F>
  void state(const F& declare) const {
    declare(detail::per_element("sum", initial_accumulator_value));
  }

  template <class Real>
  struct Formula : detail::Keeps<1> {
    Real rate, eps, decay;

    CUEMBED_HD Formula(const Adagrad& rule, double lr, std::int64_t /*step*/)
        : rate(Real(lr)), eps(Real(rule.eps)), decay(Real(rule.weight_decay)) {}

    CUEMBED_HD void operator()(Real& w, Real g, Real* state) const {
      g = detail::with_decay(g, decay, w);
      state[0] += g * g;
      w -= rate * detail::over_root(g, state[0], eps);
    }
  };
};

}  // namespace cuembed

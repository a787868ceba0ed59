#pragma once

#include "cuembed/detail/base/lookups.hpp"
#include "cuembed/detail/optim/rule.hpp"

namespace cuembed {

/// FTRL-Proximal, as Keras has it at a learning rate power of -0.5:
/// z += g - (sqrt(n + g^2) - sqrt(n)) / lr * w; n += g^2;
/// w = (clamp(z, -l1, l1) - z) / ((sqrt(n) + beta) / lr + 2 * l2).
/// The formula divides by lr, so a step at a rate of zero leaves the rows and their state alone.
struct Ftrl {
  double l1 = 0;
  double l2 = 0;
  double beta = 0;
  /// What n starts as.
  double initial_accumulator_value = 0.1;

  static constexpr const char* name = "Ftrl";

  template <class F>
  void hyperparameters(const F& f) {
    f("l1", l1);
    f("l2", l2);
    f("beta", beta);
    f("initial_accumulator_value", initial_accumulator_value);
  }

  template <class F>
  void state(const F& declare) const {
    declare(detail::per_element("accumulator", initial_accumulator_value));
    declare(detail::per_element("linear"));
  }

  template <class Real>
  struct Formula : detail::Keeps<2> {
    Real rate, l1, damping;

    CUEMBED_HD Formula(const Ftrl& rule, double lr, std::int64_t /*step*/)
        : rate(Real(lr)), l1(Real(rule.l1)), damping(Real(rule.beta + 2 * rule.l2 * lr)) {}

    CUEMBED_HD void operator()(Real& w, Real g, Real* state) const {
      if (rate == 0) return;
      Real& n = state[0];
      Real& z = state[1];
      const Real old_root = detail::quick_sqrt(n);
      n += g * g;
      const Real root = detail::quick_sqrt(n);
      // This is the difference of the two roots, in a form that loses no digits as n grows.
      const Real growth = detail::quick_divide(g * g, root + old_root);
      z += g - detail::quick_divide(growth, rate) * w;
      const Real excess = detail::larger(-l1, detail::smaller(z, l1)) - z;
      // With no accumulator, gradient or damping, the formula is 0 / 0 and the weight stays.
      if (root + damping != 0) w = detail::quick_divide(rate * excess, root + damping);
    }
  };
};

}  // namespace cuembed

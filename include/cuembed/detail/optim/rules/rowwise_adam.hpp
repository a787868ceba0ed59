#pragma once

#include "cuembed/detail/optim/rules/adam.hpp"

namespace cuembed {

/// `Adam` with one v for each row, which takes the mean of the row's g^2.
struct RowwiseAdam {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double decoupled_decay = 0;

  static constexpr const char* name = "RowwiseAdam";

  template <class F>
  void hyperparameters(const F& f) {
    f("beta1", beta1, 1);
    f("beta2", beta2, 1);
    f("eps", eps);
    f("decoupled_decay", decoupled_decay);
  }

  template <class F>
  void state(const F& declare) const {
    declare(detail::per_element("exp_avg"));
    declare(detail::per_row("row_exp_avg_sq"));
  }

  template <class Real>
  struct Formula : detail::Keeps<1, true> {
    Adam::Formula<Real> adam;

    CUEMBED_HD Formula(const RowwiseAdam& rule, double lr, std::int64_t step)
        : adam(rule, lr, step) {}

    CUEMBED_HD Real update_row(Real v, Real mean_square) const {
      return v + adam.square_gain * (mean_square - v);
    }

    CUEMBED_HD void operator()(Real& w, Real g, Real* state) const {
      state[0] += adam.mean_gain * (g - state[0]);
      const Real direction = detail::over_root(state[0], state[1], adam.eps);
      w = detail::scaled_minus(adam.kept, w, adam.rate * direction);
    }
  };
};

}  // namespace cuembed

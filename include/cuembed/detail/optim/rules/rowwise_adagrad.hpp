#pragma once

#include "cuembed/detail/optim/rule.hpp"

namespace cuembed {

/// Adagrad with one s for each row, as FBGEMM has it:
/// g += weight_decay * w; s += the mean of the row's g^2; w -= lr * g / (sqrt(s) + eps).
struct RowwiseAdagrad {
  double eps = 1e-8;
  double weight_decay = 0;
  /// What s starts as.
  double initial_accumulator_value = 0;

  static constexpr const char* name = "RowwiseAdagrad";

  template <class F>
  void hyperparameters(const F& f) {
    f("eps", eps);
    f("weight_decay", weight_decay);
    f("initial_accumulator_value", initial_accumulator_value);
  }

  template <class F>
  void state(const F& declare) const {
    declare(detail::per_row("row_sum", initial_accumulator_value));
  }

  template <class Real>
  struct Formula : detail::Keeps<0, true> {
    static constexpr bool has_scaled_step = true;
    Real rate, eps, decay;

    CUEMBED_HD Formula(const RowwiseAdagrad& rule, double lr, std::int64_t /*step*/)
        : rate(Real(lr)), eps(Real(rule.eps)), decay(Real(rule.weight_decay)) {}

    CUEMBED_HD Real row_decay() const { return decay; }
    CUEMBED_HD Real update_row(Real sum, Real mean_square) const { return sum + mean_square; }

    CUEMBED_HD detail::ScaledStep<Real> scaled_step(Real sum) const {
      // With no eps, a row whose squares are all zero has nothing to scale.
      const Real scale = detail::over_root<Real>(sum + eps != 0 ? rate : 0, sum, eps);
      return {decay != 0 ? 1 - scale * decay : 1, scale};
    }
  };
};

}  // namespace cuembed

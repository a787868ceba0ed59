#pragma once

#include "cuembed/detail/optim/rule.hpp"

namespace cuembed {

/// As torch.optim.SparseAdam, after w *= 1 - lr * decoupled_decay:
/// m += (1 - beta1) (g - m); v += (1 - beta2) (g^2 - v);
/// w -= lr * sqrt(1 - beta2^step) / (1 - beta1^step) * m / (sqrt(v) + eps).
struct Adam {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double decoupled_decay = 0;

  static constexpr const char* name = "Adam";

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
    declare(detail::per_element("exp_avg_sq"));
  }

  template <class Real>
  struct Formula : detail::Keeps<2> {
    Real rate, kept, eps, mean_gain, square_gain;

    /// `RowwiseAdam` has the same members, and makes its formula from this one.
    template <class Rule>
    CUEMBED_HD Formula(const Rule& rule, double lr, std::int64_t step)
        : rate(Real(lr * std::sqrt(1 - std::pow(rule.beta2, double(step))) /
                    (1 - std::pow(rule.beta1, double(step))))),
          kept(1 - Real(lr) * Real(rule.decoupled_decay)),
          eps(Real(rule.eps)),
          mean_gain(Real(1 - rule.beta1)),
          square_gain(Real(1 - rule.beta2)) {}

    CUEMBED_HD void operator()(Real& w, Real g, Real* state) const {
      state[0] += mean_gain * (g - state[0]);
      state[1] += square_gain * (g * g - state[1]);
      const Real direction = detail::over_root(state[0], state[1], eps);
#if defined(__CUDA_ARCH__)
      // This is the same formula with `kept * w` rounded first. The fused multiply-add is written
      // out so that every column rounds alike, whatever the compiler would choose for it.
      if constexpr (std::is_same_v<Real, double>) {
        w = ::fma(-rate, direction, kept * w);
      } else
#endif
      {
        w = detail::scaled_minus(kept, w, rate * direction);
      }
    }
  };
};

}  // namespace cuembed

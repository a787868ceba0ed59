#pragma once

#include "cuembed/detail/optim/rule.hpp"

namespace cuembed {

/// As torch.optim.SGD: g += weight_decay * w; b = momentum * b + g; w -= lr * b.
/// Without momentum it keeps no state.
struct Sgd {
  double momentum = 0;
  double weight_decay = 0;

  static constexpr const char* name = "SGD";

  template <class F>
  void hyperparameters(const F& f) {
    f("momentum", momentum);
    f("weight_decay", weight_decay);
  }

  template <class F>
  void state(const F& declare) const {
    if (momentum != 0) declare(detail::per_element("momentum"));
  }

  template <class Real>
  struct Formula : detail::Keeps<1> {
    static constexpr bool has_scaled_step = true;
    Real rate, momentum, decay;

    CUEMBED_HD Formula(const Sgd& rule, double lr, std::int64_t /*step*/)
        : rate(Real(lr)), momentum(Real(rule.momentum)), decay(Real(rule.weight_decay)) {}

    CUEMBED_HD detail::ScaledStep<Real> scaled_step(Real /*row_state*/) const {
      return {1 - rate * decay, rate};
    }

    CUEMBED_HD void operator()(Real& w, Real g, Real* state) const {
      state[0] = momentum * state[0] + detail::with_decay(g, decay, w);
      w -= rate * state[0];
    }
  };
};

}  // namespace cuembed

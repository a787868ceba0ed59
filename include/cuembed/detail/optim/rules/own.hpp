// A caller's functor, which optimizers.hpp describes, in the form of a built-in rule.
#pragma once

#include "cuembed/detail/optim/rule.hpp"

namespace cuembed {

/// What a functor is told of the update in progress.
template <class Real>
struct Step {
  Real lr;
  /// The first update has the number 1.
  std::int64_t number;
};

namespace detail {

template <class Functor, class = void>
inline constexpr bool updates_row = false;
template <class Functor>
inline constexpr bool updates_row<
    Functor, std::void_t<decltype(std::declval<const Functor&>().update_row(0.F, 0.F))>> = true;

template <class Functor>
struct OwnRule {
  Functor functor;

  template <class F>
  void hyperparameters(const F& /*f*/) {}

  template <class F>
  void state(const F& declare) const {
    for (int plane = 0; plane < Functor::state_size; ++plane) declare(per_element("state"));
    if (updates_row<Functor>) declare(per_row("row_state"));
  }

  template <class Real>
  struct Formula : Keeps<Functor::state_size, updates_row<Functor>> {
    Functor functor;
    Step<Real> step;

    CUEMBED_HD Formula(const OwnRule& rule, double lr, std::int64_t number)
        : functor(rule.functor), step{Real(lr), number} {}

    CUEMBED_HD Real update_row(Real state, Real mean_square) const {
      return functor.update_row(state, mean_square);
    }

    CUEMBED_HD void operator()(Real& w, Real g, Real* state) const { functor(w, g, state, step); }
  };
};

}  // namespace detail
}  // namespace cuembed

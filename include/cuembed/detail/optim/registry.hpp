// The list of built-in rules.
#pragma once

#include "cuembed/detail/optim/any_rule.hpp"
#include "cuembed/detail/optim/rules/adagrad.hpp"
#include "cuembed/detail/optim/rules/adam.hpp"
#include "cuembed/detail/optim/rules/ftrl.hpp"
#include "cuembed/detail/optim/rules/own.hpp"
#include "cuembed/detail/optim/rules/rowwise_adagrad.hpp"
#include "cuembed/detail/optim/rules/rowwise_adam.hpp"
#include "cuembed/detail/optim/rules/sgd.hpp"

namespace cuembed::detail {

using BuiltInRule = AnyRule<Sgd, RowwiseAdagrad, Adagrad, Adam, RowwiseAdam, Ftrl>;

/// A caller's rule as the engines take it.
template <class Rule>
auto any_rule(const Rule& rule) {
  if constexpr (std::is_same_v<Rule, BuiltInRule> || BuiltInRule::can_hold<Rule>) {
    return BuiltInRule(rule);
  } else {
    return AnyRule<OwnRule<Rule>>(OwnRule<Rule>{rule});
  }
}

}  // namespace cuembed::detail

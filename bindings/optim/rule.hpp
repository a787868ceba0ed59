// An optimizer's rule, as python/cuembed/_rules.py describes it.
#pragma once

#include <string_view>
#include <variant>
#include <vector>

#include "cuembed/detail/optim/rules.hpp"

namespace cuembed::python {

using Rule = std::variant<Sgd, Adagrad, RowwiseAdagrad, Adam>;

/// By the name of its Python class, with the numbers in the order of its members.
inline Rule make_rule(std::string_view name, const std::vector<double>& numbers) {
  if (name == "SGD") return Sgd{numbers.at(0), numbers.at(1)};
  if (name == "Adagrad") return Adagrad{numbers.at(0)};
  if (name == "RowwiseAdagrad") return RowwiseAdagrad{numbers.at(0)};
  return Adam{numbers.at(0), numbers.at(1), numbers.at(2), numbers.at(3)};
}

}  // namespace cuembed::python

// One rule out of several, chosen at run time. The built-in rules share their kernels this way: the
// choice is a branch that all threads take alike, so a new rule adds no kernel to compile.
#pragma once

#include <algorithm>
#include <new>
#include <string_view>
#include <vector>

#include "cuembed/detail/optim/rule.hpp"
#include "cuembed/detail/tables/state.hpp"

namespace cuembed::detail {

/// As `std::variant`, for types that can be copied as bytes, and in device code too.
template <class... Types>
class Variant {
 public:
  template <class T>
  static constexpr bool can_hold = (std::is_same_v<T, Types> || ...);

  template <class T>
  CUEMBED_HD void set(const T& value) {
    index_ = 0;
    (void)((std::is_same_v<T, Types> || (++index_, false)) || ...);
    ::new (static_cast<void*>(bytes_)) T(value);
  }

  CUEMBED_CALLS_EITHER_SIDE
  template <class F>
  CUEMBED_HD void visit(const F& f) const {
    int i = 0;
    (void)((index_ == i++ && (f(*reinterpret_cast<const Types*>(bytes_)), true)) || ...);
  }

 private:
  static constexpr std::size_t size = std::max({sizeof(Types)...});

  alignas(Types...) unsigned char bytes_[size] = {};
  int index_ = -1;
};

template <class... Rules>
struct AnyRule {
  template <class Real>
  using Formula = Variant<typename Rules::template Formula<Real>...>;

  template <class Rule>
  static constexpr bool can_hold = Variant<Rules...>::template can_hold<Rule>;

  AnyRule() = default;

  /// Checks the rule's hyperparameters.
  template <class Rule, class = std::enable_if_t<can_hold<Rule>>>
  AnyRule(Rule rule) {
    rule.hyperparameters([](const char* name, double value, double limit = INFINITY) {
      require(value >= 0 && value < limit, Operation::step, name, " is ", value,
              ", expected 0 or more and below ", limit);
    });
    rule.state([&](const StateArray& array) {
      array.is_per_row ? void(shape.has_row_state = true) : void(++shape.planes);
    });
    is_scaled_step = Rule::template Formula<float>::has_scaled_step && shape.planes == 0;
    chosen.set(rule);
  }

  /// `numbers` are the hyperparameters in order. Those that are left out keep their defaults.
  static AnyRule named(std::string_view name, const std::vector<double>& numbers) {
    AnyRule found;
    const auto try_rule = [&](auto rule) {
      if (name != rule.name) return false;
      std::size_t count = 0;
      rule.hyperparameters([&](const char* /*name*/, double& member, auto... /*limit*/) {
        if (count < numbers.size()) member = numbers[count];
        ++count;
      });
      require(numbers.size() <= count, Operation::step, rule.name, " has ", count,
              " hyperparameters, got ", numbers.size());
      found = rule;
      return true;
    };
    require((try_rule(Rules{}) || ...), Operation::step, "there is no rule named ", name);
    return found;
  }

  std::vector<StateArray> state_arrays() const {
    std::vector<StateArray> arrays;
    chosen.visit([&](const auto& rule) {
      rule.state([&](const StateArray& array) { arrays.push_back(array); });
    });
    return arrays;
  }

  template <class Real>
  CUEMBED_HD void make_formula(Formula<Real>& formula, double lr, std::int64_t step) const {
    chosen.visit([&](const auto& rule) {
      formula.set(typename std::decay_t<decltype(rule)>::template Formula<Real>(rule, lr, step));
    });
  }

  Variant<Rules...> chosen;
  StateShape shape;
  bool is_scaled_step = false;
};

/// An `Optimizer` with its rule as an `AnyRule`.
template <class Rule>
struct Update {
  Rule rule;
  float* state;
  const double* lr;
  std::int64_t* step_count;
  const std::int64_t* seed;
};

}  // namespace cuembed::detail

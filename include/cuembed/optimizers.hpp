/// Updates the rows that a batch names, and leaves every other row and its state alone.
///
/// A rule is `Sgd`, `Adagrad`, `RowwiseAdagrad` or `Adam` (optim/rules.hpp has their formulas), or
/// a functor of your own, which is called for each element of each named row:
///
///     struct SignSgd {
///       static constexpr int state_size = 0;  // floats for each element, at `state[0]` on
///       template <class Real>
///       CUEMBED_HD void operator()(Real& weight, Real grad, Real* state,
///                                  cuembed::Step<Real> step) const {
///         weight -= step.lr * ((grad > 0) - (grad < 0));
///       }
///     };
///
/// The functor is copied to the device, and may have about 100 bytes of members.
/// `grad` is the sum over the row's duplicates. `Real` is float, or double for such a table.
///
/// Gradients have the table's type, or are float32 for a 16-bit table. One made from bad input, or
/// a `t` that was, changes no row, state or step count. Errors are otherwise as in forward.hpp.
#pragma once

#include <vector>

#include "cuembed/table_set.hpp"

#if !defined(CUEMBED_PRECOMPILED)
#include "cuembed/detail/ops/apply.hpp"
#include "cuembed/detail/ops/step.hpp"
#endif

namespace cuembed {

/// All four arrays are on the tables' device, so a replayed graph advances and sees a new rate.
template <class Rule>
struct Optimizer {
  Rule rule;
  /// `state_floats` numbers, zeros at first, aligned to 16 bytes. Null if there are none.
  float* state = nullptr;
  const double* lr = nullptr;
  /// The updates made so far.
  std::int64_t* step_count = nullptr;
  /// 16-bit tables round stochastically, with noise keyed by this, the step, the table, the row and
  /// the column. Null rounds to nearest.
  const std::int64_t* seed = nullptr;
};

/// The state has a plane for each number that an element keeps (Adam: the mean, then the square's).
/// A plane holds each table's `rows * width` floats in turn, each rounded up to a multiple of 4.
/// `RowwiseAdagrad` has just each table's `rows` floats in turn. A set's cached tables are left
/// out.
template <class Rule>
std::int64_t state_floats(const Rule& rule, const detail::SetLayout& tables) {
  return detail::state_floats(detail::rule_for<float>(rule), detail::SetAccess::of(tables));
}

template <class Rule>
std::int64_t state_floats(const Rule& rule, InMatrix table) {
  return state_floats(rule, detail::SetLayout::of_one(table));
}

namespace detail {

template <class G, class Rule>
auto update_of(const Optimizer<Rule>& optimizer) {
  const auto rule = rule_for<Wide<Element<G>>>(optimizer.rule);
  return Update<std::remove_const_t<decltype(rule)>>{rule, optimizer.state, optimizer.lr,
                                                     optimizer.step_count, optimizer.seed};
}

}  // namespace detail

/// Backward and the update in one pass; no gradient is stored.
template <class Device, class Rule, class G>
void step(const Device& device, const Optimizer<Rule>& optimizer, OutMatrix table,
          Matrix<G> grad_output, const Transposed& t) {
  detail::run_step(device, detail::update_of<G>(optimizer), detail::SetLayout::of_one(table),
                   detail::as_input(grad_output), t);
}

template <class Device, class Rule, class T, class G>
void step(const Device& device, const Optimizer<Rule>& optimizer, const TableSet<T>& tables,
          Matrix<G> grad_output, const Transposed& t) {
  static_assert(!std::is_const_v<T>, "an update writes to the tables");
  detail::run_step(device, detail::update_of<G>(optimizer), tables, detail::as_input(grad_output),
                   t);
}

/// The same update from a stored gradient: `StoredGrad{values, rows, faulty}`.
///
/// With `rows`, row i of `values` belongs to table row `rows[i]`; -1 is skipped and duplicates add
/// up. Without, `values` has the table's shape, and its rows of zeros count as not named.
/// `faulty` is optional: the mark of a `CompressedGrad`. All have the type G.
template <class G, class Device, class Rule>
void apply(const Device& device, const Optimizer<Rule>& optimizer, OutMatrix table,
           const StoredGrad& grad) {
  detail::run_apply<Device, detail::Element<G>>(device, detail::update_of<G>(optimizer),
                                                detail::SetLayout::of_one(table), {grad});
}

/// One gradient for each table. Unlike `step`, this has launches of its own for each.
template <class G, class Device, class Rule, class T>
void apply(const Device& device, const Optimizer<Rule>& optimizer, const TableSet<T>& tables,
           const std::vector<StoredGrad>& grads) {
  static_assert(!std::is_const_v<T>, "an update writes to the tables");
  detail::run_apply<Device, detail::Element<G>>(device, detail::update_of<G>(optimizer), tables,
                                                grads);
}

// The `Cuda::scratch` of these calls, for any rule. They read only sizes and types.

inline std::size_t step_scratch_bytes(const detail::SetLayout& tables, InMatrix grad_output,
                                      std::int64_t nnz) {
  return detail::cuda::step_scratch(tables, grad_output, nnz);
}

inline std::size_t step_scratch_bytes(InMatrix table, InMatrix grad_output, std::int64_t nnz) {
  return step_scratch_bytes(detail::SetLayout::of_one(table), grad_output, nnz);
}

/// For one table, pass `{grad}`.
inline std::size_t apply_scratch_bytes(const std::vector<StoredGrad>& grads) {
  return detail::cuda::apply_scratch(grads);
}

}  // namespace cuembed

/// Updates the rows that a batch names, and leaves every other row and its state alone.
///
/// A rule is `Sgd`, `Adagrad`, `RowwiseAdagrad`, `Adam`, `RowwiseAdam` or `Ftrl`, whose formulas
/// are in detail/optim/rules/. Or it is a functor of your own, which is called for each element of
/// each named row:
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
/// The functor is copied to the device, and may have about 100 bytes of members. `grad` is the sum
/// over the row's duplicates. `Real` is float, or double for a float64 gradient.
///
/// A functor may also keep one float for each row. Its `Real update_row(Real state, Real
/// mean_square) const` is then called first, with the mean square of the row's gradient, and
/// returns the new number. Each element reads that at `state[state_size]`.
///
/// Gradients have the table's type, or are float32 for a 16-bit table. For a set of several types
/// they are float32, or float64 if a table is. One made from bad input, or a `t` that was, changes
/// no row, state or step count. Errors are otherwise as in forward.hpp.
///
/// In the calls below, `tables` is a `Matrix<T>`, an `OutMatrix`, a `CachedTable<T>`, a
/// `TableSet` or, for `step`, a `DynamicTable<T>`.
#pragma once

#include <vector>

#include "cuembed/table_set.hpp"

#if !defined(CUEMBED_PRECOMPILED)
#include "cuembed/detail/ops/gradients/update.hpp"
#endif

namespace cuembed {

/// All four arrays are on the tables' device, so a replayed graph advances and sees a new rate.
template <class Rule>
struct Optimizer {
  Rule rule;
  /// `state_floats` numbers, aligned to 16 bytes, as `reset_state` leaves them before the first
  /// step. Null if there are none.
  float* state = nullptr;
  const double* lr = nullptr;
  /// The updates made so far.
  std::int64_t* step_count = nullptr;
  /// 16-bit tables round stochastically, with noise keyed by this, the step, the table, the row and
  /// the column. Null rounds to nearest.
  const std::int64_t* seed = nullptr;
};

namespace detail {

template <class Rule, class Given>
StateLayout state_layout_of(const Rule& rule, const Given& tables) {
  return {any_rule(rule).shape, as_tables(tables).state_size};
}

template <class Given, class Rule>
auto update_of(const Optimizer<Rule>& optimizer) {
  static_assert(TraitsOf<Given>::is_writable, "an update writes to the tables");
  return Update<decltype(any_rule(optimizer.rule))>{any_rule(optimizer.rule), optimizer.state,
                                                    optimizer.lr, optimizer.step_count,
                                                    optimizer.seed};
}

}  // namespace detail

/// The arrays that a rule keeps, in the order in which they are stored.
template <class Rule>
std::vector<StateArray> state_arrays(const Rule& rule) {
  return detail::any_rule(rule).state_arrays();
}

/// The size of `Optimizer::state`. It holds each of `state_arrays` in turn. An array with a number
/// for each element has each table's `rows * width` floats, rounded up to a multiple of 4. One with
/// a number for each row has each table's `rows`. Cached and dynamic tables are left out: see
/// their `carry_state`.
template <class Rule, class Tables = InMatrix>
std::int64_t state_floats(const Rule& rule, const Tables& tables) {
  return detail::state_layout_of(rule, tables).floats();
}

/// Where in the state one of `state_arrays` starts for table number `table`.
template <class Rule, class Tables = InMatrix>
std::int64_t state_offset(const Rule& rule, const Tables& tables, int array, int table = 0) {
  const detail::Tables& all = detail::as_tables(tables);
  const detail::StateLayout layout = detail::state_layout_of(rule, all);
  detail::require(array >= 0 && array < layout.shape.arrays() && table >= 0 &&
                      table < all.table_count() && all.tables[table].cache == nullptr &&
                      all.tables[table].dynamic == nullptr,
                  detail::Operation::step, "the state has no array ", array, " for table ", table);
  return layout.offset(array, all.tables[table].state_before);
}

/// Fills the state with its initial values. Those are zeros, unless the rule has an
/// `initial_accumulator_value`. It needs no scratch.
template <class Device, class Rule, class Tables = InMatrix>
void reset_state(const Device& device, const Rule& rule, const Tables& tables, float* state) {
  detail::run_reset_state(device, state_arrays(rule), detail::state_layout_of(rule, tables), state);
}

/// Backward and the update in one pass; no gradient is stored.
template <class Device, class Rule, class G, class Tables = OutMatrix>
void step(const Device& device, const Optimizer<Rule>& optimizer, const Tables& tables,
          Matrix<G> grad_output, const Transposed& t) {
  detail::run_step(device, detail::update_of<Tables>(optimizer), detail::as_tables(tables),
                   detail::as_input(grad_output), t);
}

/// The same update from a stored gradient: `StoredGrad{values, rows, faulty}`.
///
/// With `rows`, row i of `values` belongs to table row `rows[i]`; -1 is skipped and duplicates add
/// up. Without, `values` has the table's shape, and its rows of zeros count as not named.
/// `faulty` is optional: the mark of a `CompressedGrad`. `values` has the type G.
template <class G, class Device, class Rule, class Table = OutMatrix,
          class = std::enable_if_t<!std::is_base_of_v<detail::Tables, Table>>>
void apply(const Device& device, const Optimizer<Rule>& optimizer, const Table& table,
           const StoredGrad& grad) {
  detail::run_apply<detail::Element<G>>(device, detail::update_of<Table>(optimizer),
                                        detail::Tables(table), grad);
}

/// With one gradient for each table of a set. They have fewer than 2^31 rows in all, and the tables
/// fewer than 2^32 - 1. On the GPU their addresses travel as those of `backward` do.
template <class G, class Device, class Rule, class Set, class = detail::IfSet<Set>>
void apply(const Device& device, const Optimizer<Rule>& optimizer, const Set& tables,
           const std::vector<StoredGrad>& grads) {
  detail::run_apply<detail::Element<G>>(device, detail::update_of<Set>(optimizer), tables, grads);
}

// The `Cuda::scratch` of these calls, for any rule. They read only sizes and types.

template <class Tables = InMatrix>
std::size_t step_scratch_bytes(const Tables& tables, InMatrix grad_output, std::int64_t nnz) {
  return detail::cuda::step_scratch(detail::as_tables(tables), grad_output, nnz);
}

/// For one table, pass `{grad}`.
inline std::size_t apply_scratch_bytes(const std::vector<StoredGrad>& grads) {
  return detail::cuda::apply_scratch(grads);
}

}  // namespace cuembed

// The sink that applies an optimizer's rule to a table.
//
// If the rule has row state, the engine first adds up the `squares` of the whole row, passes them
// through `next_row_state`, stores the result, and hands it to `write`.
//
// A segment's number is its target. Without a cache that is a row of the table. With one, `out` is
// the cache's slots, and the targets after those are the rows of the table behind it.
#pragma once

#include "cuembed/detail/engine/rounding.hpp"
#include "cuembed/detail/engine/sinks.hpp"
#include "cuembed/detail/optim/any_rule.hpp"
#include "cuembed/detail/tables/cache/cache.hpp"

namespace cuembed::detail {

/// The numbers of a step that lie on the tables' device, so that a replayed graph sees new ones.
struct StepInputs {
  const double* lr = nullptr;
  std::int64_t* step_count = nullptr;
  const std::int64_t* seed = nullptr;
  /// Not 0 if the batch was bad. The step then changes nothing.
  const std::int32_t* faulty = nullptr;
  /// A step may take several passes, and only the last adds to the count.
  bool is_last_pass = true;

  CUEMBED_HD bool is_faulty() const { return *faulty != 0; }
  CUEMBED_HD void count_step() const {
    if (is_last_pass && !is_faulty()) ++*step_count;
  }
};

/// G is the gradient's element type, and `Rule` an `AnyRule`.
template <class G, class Rule>
struct UpdateRows {
  using Real = Wide<G>;

  OutMatrix out;
  StateView state;
  Rule rule;
  /// The table's index in its set.
  int table;
  bool is_stochastic;
  /// Whether some target may lie past `out`, in the table behind the cache.
  bool has_misses = false;
  const CacheView* cache = nullptr;
  Real inverse_width = 1 / static_cast<Real>(out.width);
  // `begin` sets the rest.
  Real row_decay = 0;
  /// The update of every row, for a rule that `is_scaled_step` and has no row state.
  ScaledStep<Real> common_step = {};
  typename Rule::template Formula<Real> formula = {};
  Noise noise = {};

  /// Reads the step's inputs. It comes before every other call, on the tables' device.
  CUEMBED_HD void begin(const StepInputs& inputs) {
    const std::int64_t number = *inputs.step_count + 1;
    noise = Noise::of(is_stochastic ? *inputs.seed : 0, number, table);
    rule.template make_formula<Real>(formula, *inputs.lr, number);
    formula.visit([&](const auto& own) {
      using Formula = std::decay_t<decltype(own)>;
      row_decay = own.row_decay();
      if constexpr (Formula::has_scaled_step && !Formula::has_row_state) {
        common_step = own.scaled_step(0);
      }
    });
  }

  CUEMBED_HD bool has_row_state() const { return rule.shape.has_row_state; }
  CUEMBED_HD bool is_in_out(std::uint32_t target) const { return target < out.rows; }

  CUEMBED_HD float& row_state(std::uint32_t target) const {
    return is_in_out(target) ? state.rows[target] : cache->host.state.rows[target - out.rows];
  }

  /// What N columns of a gradient add to their row's sum of squares.
  template <class Math, int N>
  CUEMBED_HD Real squares(std::uint32_t target, int column, const vec<Real, N>& grad) const {
    if (row_decay == 0) return squares_of(grad);
    return squares_of(fma(row_decay, load_weights<Math, N>(locate(target), column), grad));
  }

  CUEMBED_HD float next_row_state(Real row_state, Real squares) const {
    formula.visit([&](const auto& own) {
      if constexpr (std::decay_t<decltype(own)>::has_row_state) {
        row_state = own.update_row(row_state, squares * inverse_width);
      }
    });
    return static_cast<float>(row_state);
  }

  /// Calls `f` with the formula if that has row state and a scaled step, which then differs from
  /// row to row.
  template <class F>
  CUEMBED_HD void with_row_steps(const F& f) const {
    formula.visit([&](const auto& own) {
      using Formula = std::decay_t<decltype(own)>;
      if constexpr (Formula::has_scaled_step && Formula::has_row_state) f(Formula(own));
    });
  }

  /// For prefetching. Calls `f(address in row 0, bytes from row to row)` for each array that a
  /// `write` to `out` at this column reads.
  CUEMBED_CALLS_EITHER_SIDE
  template <class F>
  CUEMBED_HD void for_each_array(int column, const F& f) const {
    if (has_row_state()) f(state.rows, std::int64_t{sizeof(float)});
    const int size = size_of(out.dtype);
    f(static_cast<const char*>(out.data) + std::int64_t{column} * size, out.stride * size);
    for (int plane = 0; plane < rule.shape.planes; ++plane) {
      f(state.plane(plane) + column, state.row_floats * std::int64_t{sizeof(float)});
    }
  }

  template <class Math, class State>
  CUEMBED_HD void write(std::uint32_t target, int column, const State& sums, Real row_state) const {
    update<Math>(locate(target), noise_row(target), column, sums.sum, row_state);
  }

  template <class Math, class T, int N>
  CUEMBED_HD vec<T, N> rounded(std::uint32_t row, int column, vec<Real, N> weights) const {
    if constexpr (is_16_bit_float<T>) {
      if constexpr (Math::has_selects && std::is_same_v<vec<Real, N>, vec<float, 8>>) {
        if (is_stochastic)
          weights = Math::template round_with_noise<T>(weights, noise, row, column);
      } else if (is_stochastic) {
        const auto bits = noise.template at<N>(row, column);
        CUEMBED_UNROLL
        for (int i = 0; i < N; ++i) {
          weights[i] = round_stochastically<T>(static_cast<float>(weights[i]), bits[i]);
        }
      }
    }
    return Math::template cast<T>(weights);
  }

 private:
  struct Row {
    RowStore store;
    std::uint32_t index;
  };

  CUEMBED_HD Row locate(std::uint32_t target) const {
    Row row{{out, state}, target};
    if (!is_in_out(target)) row = {cache->host, target - static_cast<std::uint32_t>(out.rows)};
    return row;
  }

  /// The noise of stochastic rounding goes by the table's row, wherever that row lies now.
  CUEMBED_HD std::uint32_t noise_row(std::uint32_t target) const {
    if (cache == nullptr || !is_stochastic) return target;
    return is_in_out(target) ? cache->slots[target].row
                             : target - static_cast<std::uint32_t>(out.rows);
  }

  /// Calls `f` with a pointer to a row's column. A table's type is never wider than its gradient's.
  template <class F>
  CUEMBED_HD void with_weights(const Row& row, int column, const F& f) const {
    const auto call = [&](auto type) {
      f(row.store.rows.template as<typename decltype(type)::type>().row(row.index) + column);
    };
    if constexpr (sizeof(G) > 2) {
      if (out.dtype == DType::float16) return call(Type<float16>{});
      if (out.dtype == DType::bfloat16) return call(Type<bfloat16>{});
    }
    if constexpr (sizeof(G) > 4) {
      if (out.dtype == DType::float32) return call(Type<float>{});
    }
    call(Type<G>{});
  }

  template <class Math, int N>
  CUEMBED_HD vec<Real, N> load_weights(const Row& row, int column) const {
    vec<Real, N> weights;
    with_weights(row, column,
                 [&](const auto* stored) { weights = Math::template cast<Real>(load<N>(stored)); });
    return weights;
  }

  template <int planes, int N, class Formula>
  CUEMBED_HD void apply(const Formula& update_one, const Row& row, int column,
                        vec<Real, N>& weights, const vec<Real, N>& grad, Real row_state) const {
    const std::int64_t element = row.index * state.row_floats + column;
    vec<float, N> kept[planes + 1];  // an array cannot be empty
    CUEMBED_UNROLL
    for (int k = 0; k < planes; ++k) kept[k] = load<N>(row.store.state.plane(k) + element);
    CUEMBED_UNROLL
    for (int i = 0; i < N; ++i) {
      Real own[planes + 1];
      CUEMBED_UNROLL
      for (int k = 0; k < planes; ++k) own[k] = kept[k][i];
      own[planes] = row_state;
      update_one(weights[i], grad[i], own);
      CUEMBED_UNROLL
      for (int k = 0; k < planes; ++k) kept[k][i] = static_cast<float>(own[k]);
    }
    CUEMBED_UNROLL
    for (int k = 0; k < planes; ++k) store_output(row.store.state.plane(k) + element, kept[k]);
  }

  template <class Math, int N>
  CUEMBED_HD void update(const Row& row, std::uint32_t noise_key, int column,
                         const vec<Real, N>& grad, Real row_state) const {
    vec<Real, N> weights = load_weights<Math, N>(row, column);
    if (rule.is_scaled_step) {
      ScaledStep<Real> step = common_step;
      with_row_steps([&](const auto& own) { step = own.scaled_step(row_state); });
      apply<0>(step, row, column, weights, grad, row_state);
    } else {
      formula.visit([&](const auto& own) {
        using Formula = std::decay_t<decltype(own)>;
        if constexpr (Formula::state_size > 0 || !Formula::has_scaled_step) {
          this->template apply<Formula::state_size>(Formula(own), row, column, weights, grad,
                                                    row_state);
        }
      });
    }
    with_weights(row, column, [&](auto* stored) {
      using T = std::decay_t<decltype(*stored)>;
      store_output(stored, this->template rounded<Math, T>(noise_key, column, weights));
    });
  }
};

template <class Sink>
inline constexpr bool is_update = false;
template <class G, class Rule>
inline constexpr bool is_update<UpdateRows<G, Rule>> = true;

}  // namespace cuembed::detail

// The sink that applies an optimizer's rule to a table.
//
// It may need a whole row first. If it `sums_squares()`, the engine takes `row_state` through
// `with_squares`, for the whole row, and then passes that to `write`.
//
// A segment's number is a place. That is a row of `out`, which behind a cache is the cache's slots;
// the places after those are the rows of the table itself.
#pragma once

#include "cuembed/detail/engine/rounding.hpp"
#include "cuembed/detail/engine/sinks.hpp"
#include "cuembed/detail/optim/rules.hpp"
#include "cuembed/detail/tables/cache/cache.hpp"

namespace cuembed::detail {

template <class Real, int N>
CUEMBED_HD Real squares_of(const vec<Real, N>& v) {
  return sum(fma(v, v, vec<Real, N>{}));
}

/// What an update can read only where it runs.
struct StepSource {
  const double* lr = nullptr;
  std::int64_t* step_count = nullptr;
  const std::int64_t* seed = nullptr;
  /// Not 0 if the input was bad.
  const std::int32_t* veto = nullptr;
  /// A step may be several updates, of which the last counts it.
  bool is_last = true;

  CUEMBED_HD bool is_vetoed() const { return *veto != 0; }
  CUEMBED_HD void count_step() const {
    if (is_last && !is_vetoed()) ++*step_count;
  }
};

/// For gradients of type G.
template <class G, class Rule>
struct UpdateRows {
  using Real = Wide<G>;

  OutMatrix out;
  /// This table's part of the first plane.
  float* state;
  std::int64_t plane_floats;
  Rule rule;
  /// The table's number in its set.
  int table;
  bool is_stochastic;
  /// Whether some place may lie past `out`.
  bool spills = false;
  const CacheView* cache = nullptr;
  Real inverse_width = 1 / static_cast<Real>(out.width);
  RatedStep<Real> step = {};
  Noise noise = {};

  /// Comes before any `write`.
  CUEMBED_HD void begin(const StepSource& source) {
    const std::int64_t number = *source.step_count + 1;
    const double lr = *source.lr;
    noise = Noise::of(is_stochastic ? *source.seed : 0, number, table);
    step = {{static_cast<Real>(lr), number}, static_cast<Real>(rule.rate(lr, number))};
  }

  CUEMBED_HD bool sums_squares() const { return rule.is_rowwise(); }

  CUEMBED_HD float with_squares(Real row_state, Real squares) const {
    return static_cast<float>(row_state + squares * inverse_width);
  }

  CUEMBED_HD bool is_in_out(std::uint32_t place) const { return place < out.rows; }

  CUEMBED_HD float& row_state(std::uint32_t place) const {
    return is_in_out(place) ? state[place] : cache->host.state[place - out.rows];
  }

  /// What keys a place's noise: its row of the table.
  CUEMBED_HD std::uint32_t noise_row(std::uint32_t place) const {
    if (cache == nullptr || !is_stochastic) return place;
    return is_in_out(place) ? cache->slots[place].row
                            : place - static_cast<std::uint32_t>(out.rows);
  }

  /// Calls `f(address in row 0, bytes from row to row)` for each array that a `write` to `out` at
  /// this column reads.
#if defined(__CUDACC__)
#pragma nv_exec_check_disable
#endif
  template <class F>
  CUEMBED_HD void for_each_array(int column, const F& f) const {
    if (sums_squares()) f(state, std::int64_t{sizeof(float)});
    const int size = size_of(out.dtype);
    f(static_cast<const char*>(out.data) + std::int64_t{column} * size, out.stride * size);
    for (int plane = 0; plane < rule.planes(); ++plane) {
      f(state + plane * plane_floats + column, out.width * std::int64_t{sizeof(float)});
    }
  }

  template <class Math, class State>
  CUEMBED_HD void write(std::uint32_t place, int column, const State& sums, Real row_sum) const {
    RowStore store{out, state, plane_floats};
    std::uint32_t row = place;
    if (!is_in_out(place)) {
      store = cache->host;
      row -= static_cast<std::uint32_t>(out.rows);
    }
    update<Math>(store, row, noise_row(place), column, sums.sum, row_sum);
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
        for (int i = 0; i < N; ++i) weights[i] = round_stochastically<T>(weights[i], bits[i]);
      }
    }
    return Math::template cast<T>(weights);
  }

 private:
  template <class F>
  CUEMBED_HD void with_table_type(const F& f) const {
    if constexpr (std::is_same_v<G, float>) {
      if (out.dtype == DType::float16) return f(Type<float16>{});
      if (out.dtype == DType::bfloat16) return f(Type<bfloat16>{});
    }
    f(Type<G>{});
  }

  template <class Math, int N>
  CUEMBED_HD void update(const RowStore& store, std::uint32_t row, std::uint32_t key_row,
                         int column, const vec<Real, N>& grad, Real row_sum) const {
    const std::int64_t element = row * store.rows.stride + column;
    const auto state_at = [&](int plane) {
      return store.state + plane * store.plane_floats + row * out.width + column;
    };
    vec<Real, N> weights;
    with_table_type([&](auto type) {
      using T = typename decltype(type)::type;
      weights =
          Math::template cast<Real>(load<N>(static_cast<const T*>(store.rows.data) + element));
    });

    rule.visit(step, row_sum, [&](auto planes, const auto& update_one) {
      constexpr int count = decltype(planes)::value;
      vec<float, N> kept[count + 1];  // an array cannot be empty
      CUEMBED_UNROLL
      for (int k = 0; k < count; ++k) kept[k] = load<N>(state_at(k));
      CUEMBED_UNROLL
      for (int i = 0; i < N; ++i) {
        Real own[count + 1] = {};
        CUEMBED_UNROLL
        for (int k = 0; k < count; ++k) own[k] = kept[k][i];
        update_one(weights[i], grad[i], own);
        CUEMBED_UNROLL
        for (int k = 0; k < count; ++k) kept[k][i] = static_cast<float>(own[k]);
      }
      CUEMBED_UNROLL
      for (int k = 0; k < count; ++k) store_output(state_at(k), kept[k]);
    });

    with_table_type([&](auto type) {
      using T = typename decltype(type)::type;
      store_output(static_cast<T*>(store.rows.data) + element,
                   rounded<Math, T>(key_row, column, weights));
    });
  }
};

template <class Sink>
inline constexpr bool is_update = false;
template <class G, class Rule>
inline constexpr bool is_update<UpdateRows<G, Rule>> = true;

}  // namespace cuembed::detail

// A sink says what becomes of a reduced segment.
//
// The engine calls `write<Math>(segment, column, state)` exactly once for every N columns of every
// segment. `access_width()` is the largest N that the sink's addresses are aligned for.
#pragma once

#include <cmath>
#include <cstdint>

#include "cuembed/detail/engine/reducers.hpp"
#include "cuembed/detail/engine/sources.hpp"

namespace cuembed::detail {

/// A `Math` may overload this, to store in another way.
template <class Math, class T, int N>
CUEMBED_HD void store_columns(Math /*math*/, Matrix<T> out, std::int64_t row, int column,
                              const vec<T, N>& values) {
  store_output(out.row(row) + column, values);
}

template <class Math, class From, int N>
CUEMBED_HD void store_rounded(const OutMatrix& m, std::int64_t row, int column,
                              const vec<From, N>& values) {
  with_dtype(m.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    store_columns(Math{}, m.as<T>(), row, column, Math::template cast<T>(values));
  });
}

/// Stores a `Sum`, or adds it to what is there.
struct StoreSum {
  OutMatrix out;
  bool accumulate = false;

  int access_width() const { return detail::access_width(out); }

  template <class Math, class State>
  CUEMBED_HD void write(std::uint32_t row, int column, const State& state) const {
    using Acc = std::remove_reference_t<decltype(State{}.sum[0])>;
    write_values<Math>(row, column, Math::template cast<Wide<Acc>>(state.sum));
  }

 private:
  template <class Math, class Acc, int N>
  CUEMBED_HD void write_values(std::uint32_t row, int column, const vec<Acc, N>& sum) const {
    if (!accumulate) return store_rounded<Math>(out, row, column, sum);
    with_dtype(out.dtype, [&](auto type) {
      using T = typename decltype(type)::type;
      using Both = decltype(Acc{} + Wide<T>{});
      T* address = out.as<T>().row(row) + column;
      const auto old = Math::template cast<Both>(load<N>(address));
      store_output(address, Math::template cast<T>(old + Math::template cast<Both>(sum)));
    });
  }
};

/// Stores the quotient of a `SumAndTotal`, or zeros where the total is zero.
struct StoreMean {
  OutMatrix out;

  int access_width() const { return detail::access_width(out); }

  template <class Math, class State>
  CUEMBED_HD void write(std::uint32_t bag, int column, const State& state) const {
    auto values = Math::template cast<decltype(state.total)>(state.rows.sum);
    divide(values, state.total);
    store_rounded<Math>(out, bag, column, values);
  }

 private:
  template <class T, int N>
  CUEMBED_HD static void divide(vec<T, N>& values, T total) {
    if (total == 0) {
      values = {};
      return;
    }
    CUEMBED_UNROLL
    for (int i = 0; i < N; ++i) values[i] /= total;
  }
};

/// Stores a `Max` and, if asked, the position that won each column (-1 in an empty bag).
struct StoreMax {
  OutMatrix out;
  std::int32_t* winners = nullptr;
  std::int64_t winners_stride = out.width;

  int access_width() const { return detail::access_width(out); }

  template <class Math, class State>
  CUEMBED_HD void write(std::uint32_t bag, int column, const State& state) const {
    write_values<Math>(bag, column, state.best, state);
  }

 private:
  template <class Math, class Acc, int N, class State>
  CUEMBED_HD void write_values(std::uint32_t bag, int column, vec<Acc, N> values,
                               const State& state) const {
    vec<std::int32_t, N> positions;
    CUEMBED_UNROLL
    for (int i = 0; i < N; ++i) {
      const bool nan_wins = ((state.first_is_nan >> i) & 1U) != 0;
      if (nan_wins) values[i] = static_cast<Acc>(NAN);
      positions[i] = static_cast<std::int32_t>((nan_wins ? state.first : state.winner[i]) - 1U);
    }
    store_rounded<Math>(out, bag, column, values);
    if (winners != nullptr) store_output(winners + bag * winners_stride + column, positions);
  }
};

template <class Real, int N>
CUEMBED_HD Real squares_of(const vec<Real, N>& v) {
  return sum(fma(v, v, vec<Real, N>{}));
}

/// Adds the squares of a `Sum` to its segment's number in `totals`. On the GPU, where many lanes
/// share a row, the engine does that in place of `write`.
struct AddSquares {
  double* totals;

  static int access_width() { return 16; }

  template <class Math, class State>
  void write(std::uint32_t segment, int /*column*/, const State& state) const {
    totals[segment] += squares_of(state.sum);
  }
};

/// Stores each bag's total weight and, unless `sums` is null, its weighted sum. The rows have width
/// 1.
struct StoreBagTotals {
  double* totals;
  double* sums;

  static int access_width() { return 1; }

  template <class Math, class State>
  CUEMBED_HD void write(std::uint32_t bag, int /*column*/, const State& state) const {
    totals[bag] = state.total;
    if (sums != nullptr) sums[bag] = state.rows.sum[0];
  }
};

}  // namespace cuembed::detail

// What the gather-reduce engine does with the rows of a segment.
//
// A reducer has a `Tag`, which travels with each row, and a `State<N>` for N columns. A state
// starts as `State<N>{}`, takes rows in order with `add`, and takes the state of the rows that
// follow with `merge`. Adding zeros under `absent()` changes nothing, so an engine need not branch.
#pragma once

#include <cstdint>

#include "cuembed/vec.hpp"

namespace cuembed::detail {

/// The arithmetic of reducers and sinks. The CPU back end substitutes SIMD versions.
struct PortableMath {
  /// Whether it has SIMD forms, for 8 floats, of the maximum, stochastic rounding and the unpacking
  /// of codes.
  static constexpr bool has_selects = false;

  template <class To, class From, int N>
  CUEMBED_HD static vec<To, N> cast(const vec<From, N>& v) {
    return cuembed::cast<To>(v);
  }

  template <class T, int N>
  CUEMBED_HD static vec<T, N> fma(Wide<T> scale, const vec<T, N>& v, const vec<T, N>& sum) {
    return cuembed::fma(vec<T, N>::filled(cuembed::cast<T>(scale)), v, sum);
  }
};

/// Converts what a source has loaded to `Acc`. A packed source overloads this and `weighted_sum`.
template <class Acc, class Math, class T, int N>
CUEMBED_HD vec<Acc, N> widened(const vec<T, N>& loaded) {
  return Math::template cast<Acc>(loaded);
}

template <class Math, class T, class Acc, int N>
CUEMBED_HD vec<Acc, N> weighted_sum(Wide<Acc> weight, const vec<T, N>& loaded,
                                    const vec<Acc, N>& sum) {
  return Math::fma(weight, widened<Acc, Math>(loaded), sum);
}

/// The weighted sum, in `Acc`.
template <class Acc>
struct Sum {
  using Weight = Wide<Acc>;
  using Tag = Weight;

  CUEMBED_HD static Tag tag(Weight weight, std::int32_t /*position*/) { return weight; }
  CUEMBED_HD static Tag absent() { return 0; }

  template <int N>
  struct State {
    vec<Acc, N> sum;

    template <class Math, class Loaded>
    CUEMBED_HD void add(const Loaded& row, Tag weight) {
      sum = weighted_sum<Math>(weight, row, sum);
    }
    CUEMBED_HD void merge(const State& later) { sum = sum + later.sum; }
  };
};

/// The weighted sum and the total of the weights, for a mean.
template <class Acc>
struct SumAndTotal : Sum<Acc> {
  template <int N>
  struct State {
    typename Sum<Acc>::template State<N> rows;
    Wide<Acc> total;

    template <class Math, class Loaded>
    CUEMBED_HD void add(const Loaded& row, Wide<Acc> weight) {
      rows.template add<Math>(row, weight);
      total += weight;
    }
    CUEMBED_HD void merge(const State& later) {
      rows.merge(later.rows);
      total += later.total;
    }
  };
};

/// PyTorch's maximum: the first of equals wins, and a NaN wins only as the bag's first entry. A
/// partial result cannot know whether it holds that entry, so it keeps both the best number and
/// whether its own first entry is NaN.
template <class Acc>
struct Max {
  using Weight = Acc;
  using Tag = std::uint32_t;  // the position plus one, so that a zeroed state is empty

  CUEMBED_HD static Tag tag(Weight /*weight*/, std::int32_t position) {
    return static_cast<Tag>(position) + 1U;
  }
  CUEMBED_HD static Tag absent() { return 0; }

  template <int N>
  struct State {
    static_assert(N <= 32, "first_is_nan has a bit for each column");

    vec<Acc, N> best;  // the largest so far, ignoring NaN
    vec<Tag, N> winner;
    Tag first;
    std::uint32_t first_is_nan;

    template <class Math, class Loaded>
    CUEMBED_HD void add(const Loaded& row, Tag tag) {
      if (tag == absent()) return;
      const vec<Acc, N> x = widened<Acc, Math>(row);
      if (first == absent()) {
        first = tag;
        CUEMBED_UNROLL
        for (int i = 0; i < N; ++i) first_is_nan |= (x[i] != x[i] ? 1U : 0U) << i;
      }
      if constexpr (Math::has_selects && std::is_same_v<vec<Acc, N>, vec<float, 8>>) {
        Math::offer(*this, x, tag);
      } else {
        CUEMBED_UNROLL
        for (int i = 0; i < N; ++i) offer(i, x[i], x[i] == x[i] ? tag : absent());
      }
    }

    CUEMBED_HD void merge(const State& later) {
      if (first == absent()) {
        first = later.first;
        first_is_nan = later.first_is_nan;
      }
      CUEMBED_UNROLL
      for (int i = 0; i < N; ++i) offer(i, later.best[i], later.winner[i]);
    }

    CUEMBED_HD void offer(int i, Acc value, Tag tag) {
      const bool is_present = tag != absent();
      const bool is_first = winner[i] == absent();
      const bool is_larger = value > best[i];
      const bool wins = is_present & (is_first | is_larger);
      best[i] = wins ? value : best[i];
      winner[i] = wins ? tag : winner[i];
    }
  };
};

}  // namespace cuembed::detail

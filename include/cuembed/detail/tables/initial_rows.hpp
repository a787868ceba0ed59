// The numbers that a row starts with: a hash of the seed, the table's name, the id and the column.
//
// Both back ends must give the same bits, and their log, sin and cos differ. So those are series
// here, of operations that IEEE 754 rounds exactly. Every product that is added to something is an
// explicit fma, which leaves a compiler nothing to contract.
#pragma once

#include <cmath>
#include <cstdint>

#include "cuembed/detail/base/distribution.hpp"
#include "cuembed/detail/engine/rounding.hpp"
#include "cuembed/detail/engine/row_teams.hpp"

namespace cuembed::detail {

// The intrinsics stay exact under nvcc's --use_fast_math.

CUEMBED_HD float exact_quotient(float a, float b) {
#if defined(__CUDA_ARCH__)
  return __fdiv_rn(a, b);
#else
  return a / b;
#endif
}

CUEMBED_HD float exact_root(float x) {
#if defined(__CUDA_ARCH__)
  return __fsqrt_rn(x);
#else
  return std::sqrt(x);
#endif
}

/// -2 ln(x), for a normal number x of at most 1.
CUEMBED_HD float minus_twice_log(float x) {
  // x = m 2^e, with m between the square roots of 1/2 and 2.
  constexpr std::uint32_t root_of_half = 0x3f3504f3U;
  constexpr std::uint32_t one = 0x3f800000U;
  const std::uint32_t moved = bit_cast<std::uint32_t>(x) + (one - root_of_half);
  const auto minus_e = static_cast<float>(127 - static_cast<std::int32_t>(moved >> 23));
  const auto m = bit_cast<float>((moved & 0x7fffffU) + root_of_half);
  // -ln(m) = 2 atanh(s).
  const float s = exact_quotient(1 - m, 1 + m);
  const float s2 = s * s;
  float series = ::fmaf(s2, 4.0F / 9, 4.0F / 7);
  series = ::fmaf(s2, series, 4.0F / 5);
  series = ::fmaf(s2, series, 4.0F / 3);
  series = ::fmaf(s2, series, 4.0F);
  constexpr float twice_log_2 = 1.38629436F;
  return ::fmaf(minus_e, twice_log_2, s * series);
}

/// A point on the unit circle, at a uniform angle.
CUEMBED_HD vec<float, 2> random_direction(std::uint32_t bits) {
  // 30 bits give an angle within pi/4 of an axis, and the other two choose the axis.
  constexpr float half_pi = 1.57079633F;
  const auto steps = static_cast<float>(static_cast<std::int32_t>(bits >> 2) - (1 << 29));
  const float x = steps * (half_pi * 0x1p-30F);
  const float x2 = x * x;
  float sine = ::fmaf(x2, 1.0F / 362880, -1.0F / 5040);
  sine = ::fmaf(x2, sine, 1.0F / 120);
  sine = ::fmaf(x2, sine, -1.0F / 6);
  sine = ::fmaf(x2 * x, sine, x);
  float cosine = ::fmaf(x2, 1.0F / 40320, -1.0F / 720);
  cosine = ::fmaf(x2, cosine, 1.0F / 24);
  cosine = ::fmaf(x2, cosine, -0.5F);
  cosine = ::fmaf(x2, cosine, 1.0F);
  // These are bit operations because a CPU would mispredict half of the branches.
  const std::uint32_t along = bit_cast<std::uint32_t>(cosine) ^ (bits << 31);
  const auto across = bit_cast<std::uint32_t>(sine);
  const std::uint32_t swap = (along ^ across) & (0U - (bits >> 1 & 1U));
  return {bit_cast<float>(along ^ swap), bit_cast<float>(across ^ swap)};
}

/// Two independent standard normal numbers, by the Box-Muller transform.
CUEMBED_HD vec<double, 2> normal_pair(std::uint64_t bits) {
  const auto steps = static_cast<float>(static_cast<std::int32_t>(bits >> 33));
  const float radius = exact_root(minus_twice_log(::fmaf(steps, 0x1p-31F, 0x1p-32F)));
  const vec<float, 2> direction = random_direction(static_cast<std::uint32_t>(bits));
  return {static_cast<double>(radius * direction[0]), static_cast<double>(radius * direction[1])};
}

/// Two independent numbers, uniform between 0 and 1.
CUEMBED_HD vec<double, 2> uniform_pair(std::uint64_t bits) {
  return {::fma(static_cast<double>(static_cast<std::uint32_t>(bits)), 0x1p-32, 0x1p-33),
          ::fma(static_cast<double>(static_cast<std::uint32_t>(bits >> 32)), 0x1p-32, 0x1p-33)};
}

/// The initial rows of one table, for any id.
class InitialRows {
 public:
  InitialRows() = default;
  InitialRows(const init::Distribution& distribution, std::uint64_t seed, std::string_view name)
      : distribution_(distribution), key_(scramble(seed)) {
    for (const char letter : name) key_ = scramble(key_ ^ static_cast<unsigned char>(letter));
  }

  /// The hash of the seed and the name.
  std::uint64_t key() const { return key_; }
  void set_key(std::uint64_t key) { key_ = key; }

  /// Each member of a team calls this, and writes its share of the row's columns.
  template <class Math, class T, class Team>
  CUEMBED_HD void write(std::uint64_t id, T* row, int width, const Team& team) const {
    const std::uint64_t start = scramble(key_ ^ scramble(id));
    for_own_columns(team, width, [&](int column, auto columns) {
      const auto numbers = this->template draw<decltype(columns)::value>(start, column);
      // A 16-bit table is the float32 one rounded, and that is the float64 one rounded.
      store_elements(row + column, Math::template cast<T>(cast<Wide<T>>(numbers)));
    });
  }

 private:
  using Kind = init::Distribution::Kind;

  /// `column` is even. A row's pairs of columns take the outputs of a SplitMix64 generator.
  template <int N>
  CUEMBED_HD vec<double, N> draw(std::uint64_t start, int column) const {
    auto numbers = vec<double, N>::filled(distribution_.shift);
    if (distribution_.kind == Kind::constant) return numbers;
    CUEMBED_UNROLL
    for (int i = 0; i < N; i += 2) {
      const auto pair_index = static_cast<std::uint64_t>((column + i) / 2);
      const std::uint64_t bits = scramble(start + pair_index * 0x9e3779b97f4a7c15U);
      const vec<double, 2> pair =
          distribution_.kind == Kind::normal ? normal_pair(bits) : uniform_pair(bits);
      numbers[i] = ::fma(distribution_.scale, pair[0], numbers[i]);
      if constexpr (N > 1) numbers[i + 1] = ::fma(distribution_.scale, pair[1], numbers[i + 1]);
    }
    return numbers;
  }

  init::Distribution distribution_;
  std::uint64_t key_ = 0;
};

/// The row teams' job that fills a table whose ids are evenly spaced.
struct FillRows {
  InitialRows initial;
  OutMatrix table;
  std::uint64_t first_id;
  std::uint64_t id_step;

  template <class Math, class Team>
  CUEMBED_HD FaultKind run(std::int64_t row, const Team& team) const {
    const std::uint64_t id = first_id + static_cast<std::uint64_t>(row) * id_step;
    with_dtype(table.dtype, [&](auto type) {
      initial.write<Math>(id, table.as<typename decltype(type)::type>().row(row),
                          static_cast<int>(table.width), team);
    });
    return FaultKind::none;
  }
};

}  // namespace cuembed::detail

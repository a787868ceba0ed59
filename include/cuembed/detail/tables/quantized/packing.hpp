// The row teams' jobs that turn rows into a quantized format, and back.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuembed/detail/engine/row_teams.hpp"
#include "cuembed/detail/tables/quantized/rows.hpp"
#include "cuembed/detail/vec/saturate.hpp"

namespace cuembed::detail {

CUEMBED_HD bool is_finite(float x) {
  return (bit_cast<std::uint32_t>(x) & 0x7f800000U) != 0x7f800000U;
}

/// The extremes of some numbers. `probe` is zero, or NaN if one of them was not finite.
template <class Real>
struct Span {
  Real low;
  Real high;
  Real probe;

  CUEMBED_HD void merge(const Span& other) {
    low = smaller(low, other.low);
    high = larger(high, other.high);
    probe += other.probe;
  }
};

/// The largest float16 that is not above `x`.
CUEMBED_HD float half_below(float x) {
  auto half = cast<float16>(x);
  if (cast<float>(half) > x) half.bits += x < 0 ? 1 : -1;
  return cast<float>(half);
}

/// The values that a row's codes stand for. They reach both of its extremes, so none is clipped.
template <class Format>
struct Levels {
  float scale;
  float bias;

  CUEMBED_HD static Levels covering(float low, float high) {
    constexpr float steps = Format::largest_code();
    constexpr float least_normal = 0x1p-126F;
    // A zero's sign would depend on the order in which the extremes were joined.
    if (low == 0) low = 0;
    if constexpr (Format::value == Quantization::int4) {
      const float bias = half_below(low);
      return {larger(0x1p-24F, -half_below((bias - high) / steps)), bias};
    } else if constexpr (Format::value == Quantization::int8) {
      return {larger(least_normal, (high - low) / steps), low};
    } else {
      return {larger(least_normal, larger(high, -low) / steps), 0};
    }
  }

  CUEMBED_HD bool are_finite() const {
    return is_finite(bias) && is_finite(scale * Format::largest_code()) &&
           is_finite(scale * Format::largest_code() + bias);
  }

  template <int N>
  CUEMBED_HD auto codes_of(vec<float, N> values) const {
    CUEMBED_UNROLL
    for (int i = 0; i < N; ++i) values[i] = (values[i] - bias) / scale;
    if constexpr (Format::is_integer) {
      vec<std::uint32_t, N> whole;
      CUEMBED_UNROLL
      for (int i = 0; i < N; ++i) {
        // The sum rounds to nearest even, and leaves the result in its low bits.
        whole[i] = bit_cast<std::uint32_t>(smaller(values[i], Format::largest_code()) + 0x1p23F);
      }
      vec<std::uint8_t, Format::code_bytes(N)> codes{};
      CUEMBED_UNROLL
      for (int i = 0; i < N; ++i) {
        codes[Format::byte_of(i)] |= whole[i] << (i * Format::code_bits % 8);
      }
      return codes;
    } else {
      return bit_cast<vec<std::uint8_t, N>>(saturate_cast<typename Format::Float8>(values));
    }
  }

  CUEMBED_HD vec<std::uint8_t, Format::tail_bytes> tail() const {
    return bit_cast<vec<std::uint8_t, Format::tail_bytes>>(
        cast<typename Format::Factor>(vec<float, 2>{scale, bias}));
  }
};

template <class T>
struct PackRows {
  Matrix<const T> table;
  Quantization format;
  Matrix<std::uint8_t> packed;

  template <class Math, class Team>
  CUEMBED_HD FaultKind run(std::int64_t row, const Team& team) const {
    const Span<Wide<T>> span = team.join(own_span<Math>(table.row(row), team));
    FaultKind fault = FaultKind::none;
    with_format(format, [&](auto known) {
      fault = this->template pack<Math, decltype(known)>(row, span, team);
    });
    return fault;
  }

 private:
  template <class Math, class Team>
  CUEMBED_HD Span<Wide<T>> own_span(const T* values, const Team& team) const {
    using Lanes = vec<Wide<T>, Team::block>;
    const auto first = cast<Wide<T>>(load_elements<1>(values)[0]);
    Lanes lows = Lanes::filled(first);
    Lanes highs = lows;
    Lanes probes{};
    for_own_columns(team, static_cast<int>(table.width), [&](int column, auto columns) {
      constexpr int N = decltype(columns)::value;
      const auto x = Math::template cast<Wide<T>>(load_elements<N>(values + column));
      CUEMBED_UNROLL
      for (int i = 0; i < N; ++i) {
        lows[i] = smaller(lows[i], x[i]);
        highs[i] = larger(highs[i], x[i]);
        probes[i] += x[i] * 0;
      }
    });
    Span<Wide<T>> span{first, first, 0};
    CUEMBED_UNROLL
    for (int i = 0; i < Team::block; ++i) span.merge({lows[i], highs[i], probes[i]});
    return span;
  }

  template <class Math, class Format, class Team>
  CUEMBED_HD FaultKind pack(std::int64_t row, const Span<Wide<T>>& span, const Team& team) const {
    auto levels = Levels<Format>::covering(cast<float>(span.low), cast<float>(span.high));
    FaultKind fault = levels.are_finite() ? FaultKind::none : FaultKind::too_large;
    if (span.probe != 0) fault = FaultKind::not_finite;
    // A row that is refused must never read as numbers.
    if (fault != FaultKind::none) levels.scale = bit_cast<float>(0x7fc00000U);
    const auto width = static_cast<int>(table.width);
    const T* const values = table.row(row);
    std::uint8_t* const codes = packed.row(row);
    for_own_columns(team, width, [&](int column, auto columns) {
      const auto x = load_elements<decltype(columns)::value>(values + column);
      store_elements(codes + Format::byte_of(column),
                     levels.codes_of(Math::template cast<float>(x)));
    });
    if (team.member() == 0) store_elements(codes + Format::code_bytes(width), levels.tail());
    return fault;
  }
};

template <class Source>
struct UnpackRows {
  Source source;
  OutMatrix out;

  template <class Math, class Team>
  CUEMBED_HD FaultKind run(std::int64_t row, const Team& team) const {
    with_dtype(out.dtype, [&](auto type) {
      this->template unpack<Math>(source.locate(row, 0),
                                  out.as<typename decltype(type)::type>().row(row), team);
    });
    return FaultKind::none;
  }

 private:
  template <class Math, class T, class Team>
  CUEMBED_HD void unpack(typename Source::Row packed, T* values, const Team& team) const {
    for_own_columns(team, source.width(), [&](int column, auto columns) {
      // Only the host loads several codes at any alignment.
      constexpr int count = decltype(columns)::value;
      constexpr int N = count == 8 ? 8 : 1;
      CUEMBED_UNROLL
      for (int at = column; at < column + count; at += N) {
        const auto x = widened<float, Math>(source.template read<N>(packed, at));
        store(values + at, Math::template cast<T>(x));
      }
    });
  }
};

}  // namespace cuembed::detail

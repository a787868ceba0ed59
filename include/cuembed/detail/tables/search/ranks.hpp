// The order of top-k's results, as integers that both back ends compare.
#pragma once

#include <cmath>
#include <cstdint>

#include "cuembed/vec.hpp"

namespace cuembed::detail {

/// A score as an integer of the same order. Both zeros have one key.
using ScoreKey = std::uint32_t;
/// NaN comes after all numbers, and a row that is filtered out after NaN.
inline constexpr ScoreKey absent_key = 0;
inline constexpr ScoreKey nan_key = 1;

CUEMBED_HD ScoreKey key_of(float score) {
  constexpr std::uint32_t sign = 0x80000000U;
  const auto bits = bit_cast<std::uint32_t>(score);
  const std::uint32_t size = bits & ~sign;
  const ScoreKey key = (bits & sign) != 0 ? sign - size : sign + size;
  return size > 0x7f800000U ? nan_key : key;
}

CUEMBED_HD float score_of(ScoreKey key) {
  constexpr std::uint32_t sign = 0x80000000U;
  if (key == absent_key) return bit_cast<float>(0xff800000U);
  if (key == nan_key) return bit_cast<float>(0x7fc00000U);
  return bit_cast<float>(key >= sign ? key - sign : sign | (sign - key));
}

/// A key above the complement of a position. The better result has the larger rank, and no two
/// results of a query have the same, so the order in which they are met decides nothing.
using Rank = std::uint64_t;
inline constexpr Rank no_rank = 0;

CUEMBED_HD Rank rank_of(ScoreKey key, std::uint32_t position) {
  return key == absent_key ? no_rank : Rank{key} << 32 | ~position;
}

CUEMBED_HD ScoreKey key_in(Rank rank) { return static_cast<ScoreKey>(rank >> 32); }
CUEMBED_HD std::uint32_t position_in(Rank rank) { return ~static_cast<std::uint32_t>(rank); }

/// It is infinite for a zero vector, and for no other.
CUEMBED_HD float inverse_norm(float sum_of_squares) {
#if defined(__CUDA_ARCH__)
  // It is within 2 ulps. An exact root and quotient are calls, around which a tile's sums spill.
  return rsqrtf(sum_of_squares);
#else
  return 1.0F / std::sqrt(sum_of_squares);
#endif
}

CUEMBED_HD float cosine_of(float dot, float row_inverse_norm, float query_inverse_norm) {
  const float cosine = dot * row_inverse_norm * query_inverse_norm;
  return row_inverse_norm == INFINITY || query_inverse_norm == INFINITY ? 0.0F : cosine;
}

}  // namespace cuembed::detail

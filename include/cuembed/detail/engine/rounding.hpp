// Stochastic rounding to the 16-bit formats. The random bits are a hash of the seed, step, table,
// row and column, so they do not depend on which thread rounds an element.
#pragma once

#include <cstdint>

#include "cuembed/vec.hpp"

namespace cuembed::detail {

/// A bijection in which every bit of the input moves every bit of the result: SplitMix64's.
CUEMBED_HD std::uint64_t scramble(std::uint64_t x) {
  x += 0x9e3779b97f4a7c15U;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
  return x ^ (x >> 31);
}

/// The same for 32 bits: MurmurHash3's.
CUEMBED_HD std::uint32_t scramble_word(std::uint32_t x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bU;
  x = (x ^ (x >> 13)) * 0xc2b2ae35U;
  return x ^ (x >> 16);
}

/// The random bits of one table in one step: 16 for each element, the same whatever vector width
/// asks for them.
struct Noise {
  static constexpr std::uint32_t pair_step = 0x9e3779b9U;

  std::uint64_t key;

  CUEMBED_HD static Noise of(std::int64_t seed, std::int64_t step, int table) {
    return {scramble(scramble(scramble(seed) + step) + table)};
  }

  CUEMBED_HD std::uint32_t start_of(std::uint32_t row) const {
    return scramble_word(row ^ static_cast<std::uint32_t>(key)) +
           static_cast<std::uint32_t>(key >> 32);
  }

  template <int N>
  CUEMBED_HD vec<std::uint32_t, N> at(std::uint32_t row, int column) const {
    const std::uint32_t start = start_of(row);
    // Wider vectors start at an even column.
    const int odd = N == 1 ? column & 1 : 0;
    vec<std::uint32_t, N> bits;
    CUEMBED_UNROLL
    for (int i = 0; i < N; ++i) {
      const std::uint32_t pair = scramble_word(start + ((column >> 1) + i / 2) * pair_step);
      bits[i] = (i + odd) % 2 == 0 ? pair & 0xffffU : pair >> 16;
    }
    return bits;
  }
};

/// Rounds x to one of its two neighbours in T, with the probabilities that make the mean x. It
/// returns a float, which converts to T exactly. `noise` is 16 random bits.
template <class T>
CUEMBED_HD float round_stochastically(float x, std::uint32_t noise) {
  constexpr bool is_half = std::is_same_v<T, float16>;
  constexpr int dropped_bits = is_half ? 13 : 16;
  constexpr float largest = is_half ? 65504.0F : 0x1.fep127F;
  const auto sign = bit_cast<std::uint32_t>(x) & 0x80000000U;
  const auto magnitude = bit_cast<float>(bit_cast<std::uint32_t>(x) ^ sign);
  // Adding float16's smallest normal number to a subnormal puts it where dropping 13 bits gives the
  // subnormals' spacing.
  const float lift = is_half && magnitude < 0x1p-14F ? 0x1p-14F : 0.0F;
  const float lifted = is_half ? magnitude + lift : magnitude;
  const std::uint32_t noisy = bit_cast<std::uint32_t>(lifted) + (noise >> (16 - dropped_bits));
  const auto cut = bit_cast<float>(noisy >> dropped_bits << dropped_bits);
  const auto rounded = bit_cast<float>(bit_cast<std::uint32_t>(is_half ? cut - lift : cut) | sign);
  return magnitude < largest ? rounded : x;
}

}  // namespace cuembed::detail

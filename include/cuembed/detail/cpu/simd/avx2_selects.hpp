// AVX2 forms of the steps that select element by element: the maximum, its gradient and stochastic
// rounding. Compilers make scalar code of the portable forms. Both give the same bits.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "cuembed/detail/cpu/simd/avx2.hpp"
#include "cuembed/detail/engine/reducers.hpp"
#include "cuembed/detail/engine/rounding.hpp"

#if defined(CUEMBED_AVX2)
namespace cuembed::detail::cpu::avx2 {

template <class T>
CUEMBED_AVX2 inline void to_words(const vec<T, 8>& v, Words& lanes) {
  static_assert(sizeof(T) == 4);
  std::memcpy(&lanes, &v, sizeof(v));
}

// nvcc 12.0 cannot compile comparisons of vectors, or `?:` on them.

CUEMBED_AVX2 inline void find_less(const Floats& a, const Floats& b, Words& mask) {
  __asm__("vcmpltps %2, %1, %0" : "=x"(mask) : "x"(a), "x"(b));
}

CUEMBED_AVX2 inline void find_numbers(const Floats& a, Words& mask) {
  __asm__("vcmpordps %1, %1, %0" : "=x"(mask) : "x"(a));
}

CUEMBED_AVX2 inline void find_equal(const Words& a, std::uint32_t b, Words& mask) {
  __asm__("vpcmpeqd %2, %1, %0" : "=x"(mask) : "x"(a), "x"(Words{} + b));
}

template <class Lanes>
CUEMBED_AVX2 inline void set_where(const Words& mask, const Lanes& from, Lanes& to) {
  __asm__("vblendvps %2, %1, %0, %0" : "+x"(to) : "x"(from), "x"(mask));
}

/// `Max::State::offer` for 8 columns at once. A NaN never becomes the best.
CUEMBED_AVX2 inline void offer(Max<float>::State<8>& state, const vec<float, 8>& row,
                               std::uint32_t tag) {
  Floats x;
  Floats best;
  Words winner;
  to_register(row, x);
  to_register(state.best, best);
  to_words(state.winner, winner);
  Words is_larger;
  Words is_first;
  Words is_number;
  find_less(best, x, is_larger);
  find_equal(winner, 0, is_first);
  find_numbers(x, is_number);
  const Words wins = is_larger | (is_first & is_number);
  set_where(wins, x, best);
  set_where(wins, Words{} + tag, winner);
  state.best = first_lanes<float, 8>(best);
  state.winner = first_lanes<std::uint32_t, 8>(winner);
}

/// Keeps the values of the columns whose maximum came from `position`, and zeroes the others.
CUEMBED_AVX2 inline vec<float, 8> keep_won(const vec<float, 8>& values, const std::int32_t* winners,
                                           std::int32_t position) {
  Floats x;
  Words won_by;
  to_register(values, x);
  std::memcpy(&won_by, winners, sizeof(won_by));
  Words is_won;
  find_equal(won_by, static_cast<std::uint32_t>(position), is_won);
  Floats kept{};
  set_where(is_won, x, kept);
  return first_lanes<float, 8>(kept);
}

/// `round_stochastically`, with the noise of 8 columns from an even one on.
template <class T>
CUEMBED_AVX2 inline vec<float, 8> round_with_noise(const vec<float, 8>& values, const Noise& noise,
                                                   std::uint32_t row, int column) {
  constexpr bool is_half = std::is_same_v<T, float16>;
  constexpr int dropped_bits = is_half ? 13 : 16;
  constexpr float largest = is_half ? 65504.0F : 0x1.fep127F;
  const Words pair = Words{0, 0, 1, 1, 2, 2, 3, 3} + static_cast<std::uint32_t>(column >> 1);
  Words bits = noise.start_of(row) + pair * Noise::pair_step;
  bits = (bits ^ (bits >> 16)) * 0x85ebca6bU;
  bits = (bits ^ (bits >> 13)) * 0xc2b2ae35U;
  bits = ((bits ^ (bits >> 16)) << Words{16, 0, 16, 0, 16, 0, 16, 0}) >> (32 - dropped_bits);

  Floats x;
  to_register(values, x);
  const Words sign = reinterpret_cast<Words>(x) & 0x80000000U;
  const auto magnitude = reinterpret_cast<Floats>(reinterpret_cast<Words>(x) ^ sign);
  const Floats least_normal = Floats{} + 0x1p-14F;
  Words is_subnormal;
  find_less(magnitude, least_normal, is_subnormal);
  Floats lift{};
  set_where(is_subnormal, least_normal, lift);
  const Floats lifted = is_half ? magnitude + lift : magnitude;
  const Words noisy = reinterpret_cast<Words>(lifted) + bits;
  const auto cut = reinterpret_cast<Floats>(noisy >> dropped_bits << dropped_bits);
  const auto rounded =
      reinterpret_cast<Floats>(reinterpret_cast<Words>(is_half ? cut - lift : cut) | sign);
  Words fits;
  find_less(magnitude, Floats{} + largest, fits);
  set_where(fits, rounded, x);
  return first_lanes<float, 8>(x);
}

}  // namespace cuembed::detail::cpu::avx2
#endif

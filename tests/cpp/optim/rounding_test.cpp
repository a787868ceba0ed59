// The arithmetic of stochastic rounding, and its noise.
#include "cuembed/detail/engine/rounding.hpp"

#include <gtest/gtest.h>

#include <cmath>

#include "cuembed/detail/cpu/simd/simd.hpp"

namespace cuembed::test {
namespace {

using detail::bit_cast;
using detail::Noise;
using detail::round_stochastically;

constexpr std::uint32_t noises = 1 << 16;

template <class T>
float value_of(int bits) {
  return cast<float>(bit_cast<T>(static_cast<std::uint16_t>(bits)));
}

template <class T>
struct StochasticRounding : testing::Test {
  static constexpr bool is_half = std::is_same_v<T, float16>;
  static constexpr int first_normal = is_half ? 0x400 : 0x80;
  static constexpr int one = is_half ? 0x3c00 : 0x3f80;
  static constexpr int largest = is_half ? 0x7bff : 0x7f7f;
  /// The places between two neighbours that it tells apart.
  static constexpr double resolution = is_half ? 1 << 13 : 1 << 16;
};

using Formats = testing::Types<float16, bfloat16>;
TYPED_TEST_SUITE(StochasticRounding, Formats);

#if defined(CUEMBED_AVX2)
TYPED_TEST(StochasticRounding, HasTheSameBitsInAvx2) {
  if (!detail::cpu::avx2::is_supported()) GTEST_SKIP() << "this processor has no AVX2";
  const Noise noise = Noise::of(3, 5, 7);
  for (std::uint32_t row = 0; row < 1 << 16; ++row) {
    // Every sign, exponent and top of a fraction, so subnormals, infinities and NaNs too.
    vec<float, 8> x{};
    for (int i = 0; i < 8; ++i) x[i] = bit_cast<float>(row << 16 | (row * i * 40503U & 0xffffU));
    const auto column = static_cast<int>(row % 100 * 8);
    const auto found = detail::cpu::Avx2Math::round_with_noise<TypeParam>(x, noise, row, column);
    const auto bits = noise.at<8>(row, column);
    for (int i = 0; i < 8; ++i) {
      ASSERT_EQ(bit_cast<std::uint32_t>(found[i]),
                bit_cast<std::uint32_t>(round_stochastically<TypeParam>(x[i], bits[i])))
          << x[i];
    }
  }
}
#endif

TYPED_TEST(StochasticRounding, GivesANeighbourAndIsRightOnAverage) {
  using This = TestFixture;
  for (const int bits : {0, 1, This::first_normal - 1, This::first_normal, This::one - 1, This::one,
                         This::largest - 1}) {
    for (const int sign : {0, 0x8000}) {
      const double inner = value_of<TypeParam>(sign | bits);
      const double outer = value_of<TypeParam>(sign | (bits + 1));
      for (const double share : {1e-6, 1 / This::resolution, 0.3, 0.5, 0.999999}) {
        const auto x = static_cast<float>(inner + share * (outer - inner));
        std::uint32_t inward = 0;
        std::uint32_t outward = 0;
        for (std::uint32_t noise = 0; noise < noises; ++noise) {
          const float rounded = round_stochastically<TypeParam>(x, noise);
          inward += rounded == inner;
          outward += rounded == outer;
        }
        EXPECT_EQ(inward + outward, noises) << x;
        // Only float16's subnormals are coarser in their resolution than a float32 is.
        const bool is_exact = !This::is_half || bits >= This::first_normal;
        EXPECT_NEAR(static_cast<double>(outward) / noises, (x - inner) / (outer - inner),
                    is_exact ? 0 : 0.5 / This::resolution)
            << x;
      }
    }
  }
}

TYPED_TEST(StochasticRounding, MovesNoNumberOfTheFormatNorAnInfinityAndKeepsNan) {
  for (int bits = 0; bits < 1 << 16; ++bits) {
    const float x = value_of<TypeParam>(bits);
    for (const std::uint32_t noise : {0U, noises / 2, noises - 1}) {
      ASSERT_EQ(bit_cast<std::uint32_t>(round_stochastically<TypeParam>(x, noise)),
                bit_cast<std::uint32_t>(x));
    }
  }
  // Noise added to these would carry into the sign, or be cut to an infinity.
  for (const std::uint32_t bits : {0x7fffffffU, 0xffffffffU, 0x7f800001U}) {
    for (const std::uint32_t noise : {0U, noises - 1}) {
      EXPECT_TRUE(std::isnan(round_stochastically<TypeParam>(bit_cast<float>(bits), noise)));
    }
  }
}

TYPED_TEST(StochasticRounding, OverflowsNoSoonerThanRoundingToNearest) {
  const float largest = value_of<TypeParam>(TestFixture::largest);
  const float rounded =
      round_stochastically<TypeParam>(std::nextafter(largest, INFINITY), noises - 1);
  EXPECT_EQ(cast<float>(cast<TypeParam>(rounded)), largest);
}

template <int N>
void expect_noise_of_single_loads(const Noise& noise, std::uint32_t row) {
  for (int column = 0; column < 64; column += N) {
    const auto bits = noise.at<N>(row, column);
    for (int i = 0; i < N; ++i) EXPECT_EQ(bits[i], noise.at<1>(row, column + i)[0]);
  }
}

TEST(RoundingNoise, DoesNotDependOnTheWidthOfALoad) {
  const Noise noise = Noise::of(-3, 8, 2);
  for (const std::uint32_t row : {0U, 77U, 0xfffffffeU}) {
    expect_noise_of_single_loads<2>(noise, row);
    expect_noise_of_single_loads<4>(noise, row);
    expect_noise_of_single_loads<8>(noise, row);
  }
}

TEST(RoundingNoise, IsUniformAlongEachPartOfItsKey) {
  constexpr int draws = 16384;
  constexpr int bins = 16;
  for (int part = 0; part < 5; ++part) {
    int counts[bins] = {};
    for (int i = 0; i < draws; ++i) {
      int key[5] = {1, 1, 1, 1, 1};
      key[part] = i;
      const std::uint32_t bits = Noise::of(key[0], key[1], key[2]).at<1>(key[3], key[4])[0];
      ASSERT_LT(bits, noises);
      ++counts[bits * bins / noises];
    }
    constexpr double mean = 1.0 * draws / bins;
    for (const int count : counts) EXPECT_NEAR(count, mean, 5 * std::sqrt(mean)) << "part " << part;
  }
}

}  // namespace
}  // namespace cuembed::test

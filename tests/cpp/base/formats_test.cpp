// The 16-bit formats, against their definitions: every number, and every point where rounding
// turns.
#include <cmath>
#include <limits>

#include "support/backend.hpp"

namespace cuembed::test {
namespace {

template <class T>
constexpr int fraction_bits = std::is_same_v<T, float16> ? 10 : 7;
template <class T>
constexpr int infinity_bits = 0x7fff >> fraction_bits<T> << fraction_bits<T>;

/// The size that these bits stand for, as if the largest exponent were an ordinary one.
template <class T>
double size_of_bits(int bits) {
  constexpr int one = 1 << fraction_bits<T>;
  constexpr int bias = (0x3fff >> fraction_bits<T>)+fraction_bits<T>;
  const int exponent = bits >> fraction_bits<T>;
  return exponent == 0 ? std::ldexp(bits, 1 - bias) : std::ldexp(one + bits % one, exponent - bias);
}

template <class T>
double value_of_bits(int bits) {
  if (bits >= 0x8000) return -value_of_bits<T>(bits - 0x8000);
  if (bits >= infinity_bits<T>) return bits == infinity_bits<T> ? INFINITY : NAN;
  return size_of_bits<T>(bits);
}

template <class T>
Dense every_number(DType dtype) {
  Dense numbers{0x10000 / 16, 16, {}, {dtype}};
  for (int bits = 0; bits < 0x10000; ++bits) numbers.values.push_back(value_of_bits<T>(bits));
  return numbers;
}

struct Roundings {
  Dense from;
  Dense to;
};

/// Each number of T, the midpoint above it, and that point's two neighbours in `From`.
template <class T, class From>
Roundings roundings() {
  const std::int64_t rows = infinity_bits<T>;
  Roundings result{{rows, 8, {}, {detail::dtype_of<From>()}}, {rows, 8, {}}};
  for (int bits = 0; bits < rows; ++bits) {
    const double below = value_of_bits<T>(bits);
    const double above = value_of_bits<T>(bits + 1);
    const auto middle = static_cast<From>((below + size_of_bits<T>(bits + 1)) / 2);
    const std::pair<double, double> cases[] = {
        {below, below},
        {std::nextafter(middle, From{0}), below},
        {middle, bits % 2 == 0 ? below : above},
        {std::nextafter(middle, std::numeric_limits<From>::infinity()), above}};
    for (const auto& [from, to] : cases) {
      result.from.values.insert(result.from.values.end(), {from, -from});
      result.to.values.insert(result.to.values.end(), {to, -to});
    }
  }
  return result;
}

template <class T, class From>
void expect_cast_rounds_once() {
  const Roundings cases = roundings<T, From>();
  for (std::size_t i = 0; i < cases.from.values.size(); ++i) {
    const auto from = static_cast<From>(cases.from.values[i]);
    const T rounded = cast<T>(from);
    ASSERT_EQ(value_of_bits<T>(rounded.bits), cases.to.values[i]) << std::hexfloat << from;
    ASSERT_EQ(rounded.bits >= 0x8000, std::signbit(from));
  }
  EXPECT_EQ(cast<T>(std::numeric_limits<From>::max()).bits, infinity_bits<T>);
  EXPECT_EQ(cast<T>(std::numeric_limits<From>::infinity()).bits, infinity_bits<T>);
  EXPECT_GT(cast<T>(std::numeric_limits<From>::quiet_NaN()).bits & 0x7fff, infinity_bits<T>);
}

template <class T>
using Cast = testing::Test;
using SixteenBitTypes = testing::Types<float16, bfloat16>;
TYPED_TEST_SUITE(Cast, SixteenBitTypes, );

TYPED_TEST(Cast, WidensEveryNumberExactly) {
  const Dense expected = every_number<TypeParam>(DType::float32);
  Dense widened = expected;
  for (int bits = 0; bits < 0x10000; ++bits) {
    widened.values[bits] = cast<float>(TypeParam{static_cast<std::uint16_t>(bits)});
  }
  EXPECT_EQ(widened, expected);
}

TYPED_TEST(Cast, RoundsFloatsToNearestEven) { expect_cast_rounds_once<TypeParam, float>(); }

TYPED_TEST(Cast, RoundsDoublesOnce) { expect_cast_rounds_once<TypeParam, double>(); }

// The kernels convert with SIMD and packed instructions of their own.
CUEMBED_TEST_SUITE(Conversions, Where::cpu, Where::gpu);

Dense converted(const Backend& backend, const Dense& table, DType to) {
  Integers every_row;
  for (std::int64_t row = 0; row < table.rows; ++row) every_row.push_back(row);
  return backend.forward(table, fixed_bags(every_row, table.rows), Mode::concat, {to});
}

template <class T>
void expect_exact_conversions(const Backend& backend) {
  constexpr DType dtype = detail::dtype_of<T>();
  const Dense numbers = every_number<T>(dtype);
  EXPECT_EQ(converted(backend, numbers, DType::float32), numbers);
  for (const Roundings& cases : {roundings<T, float>(), roundings<T, double>()}) {
    EXPECT_EQ(converted(backend, cases.from, dtype), cases.to)
        << "from " << name_of(cases.from.format.dtype);
  }
}

TEST_P(Conversions, OfFloat16AreExact) { expect_exact_conversions<float16>(backend); }

TEST_P(Conversions, OfBfloat16AreExact) { expect_exact_conversions<bfloat16>(backend); }

}  // namespace
}  // namespace cuembed::test

#include "cuembed/vec.hpp"

#include <gtest/gtest.h>

#include <vector>

namespace cuembed::test {
namespace {

static_assert(sizeof(vec<float, 4>) == 16 && alignof(vec<float, 4>) == 16);
static_assert(sizeof(vec<float16, 2>) == 4 && alignof(vec<float16, 2>) == 4);
static_assert(sizeof(vec<float, 3>) == 12 && alignof(vec<float, 3>) == 4);
static_assert(sizeof(vec<double, 8>) == 64 && alignof(vec<double, 8>) == 16);
static_assert(std::is_trivially_copyable_v<vec<bfloat16, 8>>);

using Numbers = std::vector<double>;

template <class T>
vec<T, 4> vec_of(double a, double b, double c, double d) {
  return cast<T>(vec<double, 4>{{a, b, c, d}});
}

template <class T, int N>
Numbers numbers_of(const vec<T, N>& v) {
  const vec<double, N> wide = cast<double>(v);
  return {wide.values, wide.values + N};
}

template <class T>
using Vec = testing::Test;
using ElementTypes = testing::Types<float, double, float16, bfloat16>;
TYPED_TEST_SUITE(Vec, ElementTypes, );

TYPED_TEST(Vec, StartsAsZerosOrFilled) {
  using V = vec<TypeParam, 3>;
  EXPECT_EQ(numbers_of(V{}), (Numbers{0, 0, 0}));
  EXPECT_EQ(numbers_of(V::filled(cast<TypeParam>(1.5))), (Numbers{1.5, 1.5, 1.5}));
}

TYPED_TEST(Vec, ArithmeticIsByElement) {
  const auto a = vec_of<TypeParam>(1, 2, -3, 0.5);
  const auto b = vec_of<TypeParam>(4, 0.25, 2, -8);
  EXPECT_EQ(numbers_of(a + b), (Numbers{5, 2.25, -1, -7.5}));
  EXPECT_EQ(numbers_of(fma(a, b, a)), (Numbers{5, 2.5, -9, -3.5}));
}

TYPED_TEST(Vec, ItsSumIsWiderThan16Bits) { EXPECT_EQ(sum(vec_of<TypeParam>(4096, 1, 1, 1)), 4099); }

TYPED_TEST(Vec, LoadsAndStoresAtAnyElementOfTheHost) {
  auto memory = vec_of<TypeParam>(1, 2, 3, 4);
  const vec<TypeParam, 2> middle = load<2>(&memory[1]);
  EXPECT_EQ(numbers_of(middle), (Numbers{2, 3}));
  store(&memory[1], middle + middle);
  EXPECT_EQ(numbers_of(memory), (Numbers{1, 4, 6, 4}));
}

}  // namespace
}  // namespace cuembed::test

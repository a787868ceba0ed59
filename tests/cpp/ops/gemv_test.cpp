#include <set>

#include "support/backend.hpp"
#include "support/reference.hpp"

namespace cuembed::test {
namespace {

CUEMBED_TEST_SUITE(Gemv, Where::cpu, Where::gpu);

void expect_product(const Backend& backend, const Dense& matrix, bool transposed,
                    Format of_vector) {
  const std::int64_t results = transposed ? matrix.width : matrix.rows;
  const Dense vector = random_matrix(transposed ? matrix.rows : matrix.width, 1, of_vector, 2);
  Expected expected{{results, 1}};
  for (std::int64_t n = 0; n < results; ++n) {
    for (std::int64_t k = 0; k < vector.rows; ++k) {
      expected.add(n, 0, (transposed ? matrix.at(k, n) : matrix.at(n, k)) * vector.values[k]);
    }
  }

  const DType dtype = matrix.format.dtype;
  const DeviceMatrix rows(backend.where, matrix);
  const DeviceMatrix factors(backend.where, vector);
  const InFloats given{factors.view().data, of_vector.dtype};
  const DeviceMatrix out(backend.where, results, 1, {dtype});
  const std::size_t scratch_bytes =
      transposed ? gemv_transposed_scratch_bytes(rows.view()) : gemv_scratch_bytes(rows.view());
  detail::with_dtype(dtype, [&](auto type) {
    const auto typed = rows.as<typename decltype(type)::type>();
    backend.run(scratch_bytes, [&](const auto& device) {
      transposed ? gemv_transposed(device, typed, given, out.floats())
                 : gemv(device, typed, given, out.floats());
    });
  });
  EXPECT_TRUE(matches(out.read(), expected, dtype))
      << name_of(dtype) << " " << matrix.rows << " x " << matrix.width
      << (transposed ? ", transposed" : "");
}

void expect_products(const Backend& backend, const Dense& matrix, Format of_vector) {
  for (const bool transposed : {false, true})
    expect_product(backend, matrix, transposed, of_vector);
}

TEST_P(Gemv, TakesAnyShapeInEachType) {
  for (const DType dtype : all_dtypes) {
    for (const std::int64_t width : {1, 2, 3, 8, 50, 128, 129, 2056}) {
      expect_products(backend, random_matrix(1 + 20'000 / (width + 50), width, {dtype}), {dtype});
    }
  }
}

// Only float64 shows one lost term among so many.
TEST_P(Gemv, SplitsLongSumsWithinItsScratchAtEveryAlignment) {
  for (const std::int64_t shift : {0, 1}) {
    const Format format{DType::float64, 0, shift};
    expect_products(backend, random_matrix(2, 40'002, format), format);
    expect_products(backend, random_matrix(40'002, 2, format), format);
  }
}

TEST_P(Gemv, TakesStridedMatricesAndVectorsOfOtherTypes) {
  for (const DType dtype : all_dtypes) {
    expect_products(backend, random_matrix(40, 64, {DType::float16, 3, 1}), {dtype});
    expect_products(backend, random_matrix(40, 64, {DType::float16, 8}), {dtype, 0, 1});
  }
}

TEST(GemvPlan, GivesAWarpFrom1To32ResultsByTheLength) {
  using namespace detail::cuda;
  std::set<int> warp_results;
  for (std::int64_t length = 8; length <= 256; length *= 2) {
    warp_results.insert(warp_lanes >>
                        plan_score_rows(GemvTuning(100), {1024, length, 2}, 8).lane_bits);
  }
  EXPECT_EQ(warp_results, (std::set<int>{1, 2, 4, 8, 16, 32}));
}

TEST(GemvPlan, SplitsOnlyFewLongSums) {
  EXPECT_GT(gemv_scratch_bytes(Matrix<float16>{nullptr, 8, 1 << 20}), 0U);
  EXPECT_EQ(gemv_scratch_bytes(Matrix<float16>{nullptr, 4096, 4096}), 0U);
  EXPECT_EQ(gemv_scratch_bytes(Matrix<float16>{nullptr, 1, 128}), 0U);
  EXPECT_EQ(gemv_scratch_bytes(Matrix<float16>{nullptr, 1LL << 33, 128}), 0U);
}

}  // namespace
}  // namespace cuembed::test

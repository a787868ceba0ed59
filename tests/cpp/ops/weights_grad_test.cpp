#include "support/backend.hpp"
#include "support/reference.hpp"

namespace cuembed::test {
namespace {

CUEMBED_TEST_SUITE(WeightsGrad, Where::cpu, Where::gpu);

void expect_reference(const Backend& backend, const Dense& table, std::int64_t size, Format in,
                      DType out) {
  for (const Scenario& s : scenarios(size, 7, table.rows)) {
    if (s.mode == Mode::max) continue;
    const Dense grad_output = random_matrix(s.batch.output_rows(s.mode), table.width, in, 2);
    EXPECT_TRUE(matches(backend.weights_grad(grad_output, table, s.batch, s.mode, out),
                        reference::weights_grad(grad_output, table, s.batch, s.mode),
                        table.format.dtype))
        << s.name << " of a " << name_of(table.format.dtype) << " table of width " << table.width;
  }
}

TEST_P(WeightsGrad, IsEachRowTimesItsBagsGradient) {
  EXPECT_EQ(backend.weights_grad(rows_of({1, 10}), counting_table(), csr_bags({1, 3, 0}, {0, 2, 3}),
                                 Mode::sum),
            rows_of({8, 16, 40}, 1));
}

TEST_P(WeightsGrad, AWeightAlsoMovesItsMeansDivisor) {
  // The mean of 1 and 5, weighted 1 and 3, is 4. Each of four columns gives (row - 4) / 4.
  EXPECT_EQ(backend.weights_grad(rows_of({1}), counting_table(), weighted(one_bag({0, 4}), {1, 3}),
                                 Mode::mean),
            rows_of({-3, 1}, 1));
}

TEST_P(WeightsGrad, MatchesTheReferenceInEachType) {
  for (const DType dtype : all_dtypes) {
    expect_reference(backend, random_matrix(300, 24, {dtype}), 101, {dtype}, dtype);
  }
}

TEST_P(WeightsGrad, TakesAnyWidth) {
  for (const std::int64_t width : {1, 2, 3, 8, 50, 129, 1028}) {
    expect_reference(backend, random_matrix(40, width, {DType::float16}), 11, {}, DType::float32);
  }
}

TEST_P(WeightsGrad, TakesLongBags) {
  expect_reference(backend, random_matrix(500, 8, {DType::float64}), 5003, {}, DType::float64);
}

TEST_P(WeightsGrad, TakesStridedAndMisalignedMatrices) {
  const Format odd{DType::float32, 3, 1};
  expect_reference(backend, random_matrix(25, 16, odd), 11, {}, DType::float32);
  expect_reference(backend, random_matrix(25, 16), 11, odd, DType::float32);
}

TEST_P(WeightsGrad, AbsentEntriesGetZeros) {
  Batch batch = csr_bags({5, 1, -1, 5}, {1, 3});
  batch.partial = true;
  batch.padding_idx = -1;
  EXPECT_EQ(backend.weights_grad(rows_of({1}), counting_table(), batch, Mode::sum),
            rows_of({0, 8, 0, 0}, 1));
}

TEST_P(WeightsGrad, AZeroWeightTotalPassesNoGradient) {
  EXPECT_EQ(backend.weights_grad(rows_of({1}), counting_table(), weighted(one_bag({2, 4}), {0, 0}),
                                 Mode::mean),
            rows_of({0, 0}, 1));
}

}  // namespace
}  // namespace cuembed::test

#include "support/backend.hpp"
#include "support/reference.hpp"
#include "support/tuning.hpp"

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

CUEMBED_TEST_SUITE(WeightsGradByRow, Where::gpu);

void sort_every_batch(detail::cuda::Tuning& tuning) { tuning.row_order = {1, 0, 0}; }

void expect_same_bits(const Backend& backend, const Dense& table, std::int64_t size) {
  const DType dtype = table.format.dtype;
  for (const Scenario& s : scenarios(size, 7, table.rows)) {
    if (s.mode == Mode::max) continue;
    const Dense grad_output = random_matrix(s.batch.output_rows(s.mode), table.width, {dtype}, 2);
    const Dense expected =
        backend.weights_grad(grad_output, table, s.batch, s.mode, DType::float64);
    const ChangedTuning changed(sort_every_batch);
    EXPECT_EQ(backend.weights_grad(grad_output, table, s.batch, s.mode, DType::float64), expected)
        << s.name << " of a " << name_of(dtype) << " table of width " << table.width;
  }
}

TEST_P(WeightsGradByRow, HasTheBitsOfTheBatchsOrder) {
  for (const DType dtype : all_dtypes) {
    for (const std::int64_t width : {3, 24, 1032})
      expect_same_bits(backend, random_matrix(300, width, {dtype}), 37);
  }
  // These are sorted by a cluster, and by a grid.
  for (const std::int64_t size : {3001, 9001})
    expect_same_bits(backend, random_matrix(5000, 4), size);
}

TEST_P(WeightsGradByRow, ReportsOnlyTheBadIndicesThatAreInABag) {
  const ChangedTuning changed(sort_every_batch);
  Batch batch = csr_bags({99, 3, -1, 1, -7}, {1, 4});
  batch.partial = true;
  batch.padding_idx = -1;
  const auto call = [&] {
    return backend.weights_grad(rows_of({1}), counting_table(), batch, Mode::sum);
  };
  EXPECT_EQ(call(), rows_of({0, 16, 0, 8, 0}, 1));
  batch.indices[3] = 6;
  EXPECT_TRUE(backend.throws<std::out_of_range>("index 6 at position 3", call));
}

TEST_P(WeightsGradByRow, DoesWithoutTheSortsScratch) {
  const ChangedTuning changed(sort_every_batch);
  const DeviceMatrix table(backend.where, counting_table());
  const DeviceMatrix grad_output(backend.where, rows_of({1}));
  const DeviceBags bags(backend.where, one_bag({5, 0, 5, 2}));
  const std::size_t enough = weights_grad_scratch_bytes(table.view(), bags.view, Mode::sum);
  ASSERT_GT(enough, 0U);
  EXPECT_EQ(weights_grad_scratch_bytes(bags.view, Mode::sum), 0U);
  for (const std::size_t bytes : {std::size_t{0}, enough - 1, enough}) {
    const DeviceMatrix out(backend.where, 4, 1);
    backend.run(bytes, [&](const auto& device) {
      weights_grad(device, grad_output.view(), table.as<float>(), bags.view, Mode::sum,
                   out.floats());
    });
    EXPECT_EQ(out.read(), rows_of({24, 4, 24, 12}, 1));
  }
}

}  // namespace
}  // namespace cuembed::test

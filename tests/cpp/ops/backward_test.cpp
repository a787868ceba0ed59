#include <cmath>

#include "support/backend.hpp"
#include "support/reference.hpp"

namespace cuembed::test {
namespace {

CUEMBED_TEST_SUITE(Backward, Where::cpu, Where::gpu);

/// Checks the full and the compressed gradient.
void expect_reference(const Backend& backend, const Dense& table, const Scenario& s, Format in,
                      Format out) {
  SCOPED_TRACE(s.name + " of a " + name_of(in.dtype) + " gradient");
  const Dense grad_output = random_matrix(s.batch.output_rows(s.mode), table.width, in, 2);
  const OwnedTransposed owned = backend.forward_and_transpose(table, s.batch, s.mode);
  const Expected expected = reference::backward(grad_output, table, s.batch, s.mode);
  EXPECT_TRUE(matches(backend.backward(grad_output, owned, out), expected, in.dtype));

  const Integers rows = reference::distinct_rows(s.batch, table.rows);
  const auto count = static_cast<std::int64_t>(rows.size());
  const Sparse sparse =
      backend.backward_compressed(grad_output, owned, count, out, s.batch.int64_indices);
  EXPECT_EQ(sparse.rows, rows);
  EXPECT_EQ(sparse.count, count);
  EXPECT_FALSE(sparse.faulty);
  EXPECT_TRUE(matches(sparse.values, expected.select(rows), in.dtype));
}

/// The gradient of the counting table when every element of the output's gradient is 1.
Dense gradient_of(const Backend& backend, const Batch& batch, Mode mode) {
  return backend.backward(rows_of(Numbers(batch.size, 1)), backend.transpose(batch, 6, mode));
}

TEST_P(Backward, MatchesTheReferenceInEachType) {
  for (const DType dtype : all_dtypes) {
    const Dense table = random_matrix(300, 24, {dtype});
    for (const Scenario& s : scenarios(101, 7, 300)) {
      expect_reference(backend, table, s, {dtype}, {dtype});
    }
  }
}

TEST_P(Backward, TakesAnyWidth) {
  for (const std::int64_t width : {1, 2, 3, 8, 50, 129, 1028}) {
    const Dense table = random_matrix(40, width);
    for (const Scenario& s : scenarios(37, 5, 40)) {
      if (s.batch.layout != Bags::Layout::fixed) continue;
      expect_reference(backend, table, s, {DType::float16}, {});
    }
  }
}

TEST_P(Backward, TakesHotRowsAndRowsNamedOnce) {
  for (const std::int64_t num_rows : {3, 40000}) {
    const Dense table = random_matrix(num_rows, 4);
    for (const Scenario& s : scenarios(6007, 5, num_rows)) {
      expect_reference(backend, table, s, {DType::float64}, {DType::float64});
    }
  }
}

TEST_P(Backward, LongRunsOfSmallIntegersAddUpExactly) {
  const Batch batch = random_batch(Bags::Layout::fixed, 6007, 5, 100);
  const OwnedTransposed owned = backend.transpose(batch, 100, Mode::sum);
  for (const Dense& grad_output : small_integers(6007)) {
    const Dense table{100, grad_output.width};
    EXPECT_EQ(backend.backward(grad_output, owned),
              reference::backward(grad_output, table, batch, Mode::sum).exact);
  }
}

TEST_P(Backward, TakesStridedAndMisalignedMatrices) {
  const Dense table = random_matrix(25, 16);
  const Scenario s{"sum", random_batch(Bags::Layout::csr, 90, 3, 25), Mode::sum};
  for (const DType dtype : all_dtypes) {
    for (const Format odd : {Format{dtype, 3, 0}, Format{dtype, 0, 1}, Format{dtype, 8, 2}}) {
      expect_reference(backend, table, s, odd, {});
      expect_reference(backend, table, s, {}, odd);
    }
  }
}

TEST_P(Backward, AccumulatesIntoTheNamedRowsOnly) {
  const OwnedTransposed owned = backend.transpose(csr_bags({1, 1, 4}, {0, 2, 3}), 6, Mode::sum);
  for (const DType dtype : all_dtypes) {
    const Dense start = rows_of({NAN, 2, 3, 4, 5, 6}, 4, {dtype});
    EXPECT_EQ(backend.backward_accumulate(rows_of({10, 100}), owned, start),
              rows_of({NAN, 22, 3, 4, 105, 6}));
  }
}

TEST_P(Backward, SpareCapacityIsMarkedAndZeroed) {
  const OwnedTransposed owned = backend.transpose(fixed_bags({4, 1, 4, 4}, 2), 6, Mode::sum);
  for (const std::int64_t capacity : {3, 4, 5000}) {
    Integers rows{1, 4};
    Numbers values{1, 21};
    rows.resize(capacity, -1);
    values.resize(capacity, 0);
    const Sparse sparse = backend.backward_compressed(rows_of({1, 10}), owned, capacity);
    EXPECT_EQ(sparse.rows, rows);
    EXPECT_EQ(sparse.values, rows_of(values));
    EXPECT_EQ(sparse.count, 2);
  }
}

TEST_P(Backward, NoIndicesGiveAZeroGradient) {
  const OwnedTransposed owned = backend.transpose(csr_bags({}, {0, 0, 0}), 6, Mode::mean);
  EXPECT_EQ(backend.backward(rows_of({1, 1}), owned), rows_of({0, 0, 0, 0, 0, 0}));
  EXPECT_EQ(backend.backward_compressed(rows_of({1, 1}), owned, 0).count, 0);
  const Sparse sparse = backend.backward_compressed(rows_of({1, 1}), owned, 2);
  EXPECT_EQ(sparse.rows, (Integers{-1, -1}));
  EXPECT_EQ(sparse.values, rows_of({0, 0}));
}

TEST_P(Backward, AZeroWeightTotalPassesNoGradient) {
  const Batch batch = weighted(fixed_bags({2, 4, 1, 3}, 2), {0, 0, 1, -1});
  EXPECT_EQ(gradient_of(backend, batch, Mode::mean), rows_of({0, 0, 0, 0, 0, 0}));
}

TEST_P(Backward, PaddingIsNotInAMeansDivisor) {
  Batch batch = csr_bags({3, 0, 0, 5, 0, 0}, {0, 4, 6});
  batch.padding_idx = 0;
  EXPECT_EQ(gradient_of(backend, batch, Mode::mean), rows_of({0, 0, 0, 0.5, 0, 0.5}));
}

TEST_P(Backward, IndicesOutsidePartialOffsetsGetNoGradient) {
  Batch batch = csr_bags({4, 0, 1, 2, 5, 5}, {1, 3, 4});
  batch.partial = true;
  EXPECT_EQ(gradient_of(backend, batch, Mode::sum), rows_of({1, 1, 1, 0, 0, 0}));
}

TEST_P(Backward, SixteenBitSumsDoNotStall) {
  const OwnedTransposed owned =
      backend.transpose(fixed_bags(Integers(4096, 2), 4096), 3, Mode::sum);
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    EXPECT_EQ(backend.backward(rows_of(Numbers(4096, 1), 4, {dtype}), owned, {dtype}),
              rows_of({0, 0, 4096}));
  }
}

TEST_P(Backward, TheFirstOfEqualsWinsALongBagsMax) {
  Integers indices(100000, 0);
  indices.front() = 3;
  indices[50000] = 1;
  indices.back() = 2;
  for (const Batch& batch : {one_bag(indices), csr_bags(indices, {0, 100000})}) {
    const OwnedTransposed owned =
        backend.forward_and_transpose(rows_of({1, NAN, 5, 5}), batch, Mode::max);
    EXPECT_EQ(owned.output, rows_of({5}));
    EXPECT_EQ(backend.backward(rows_of({1}), owned), rows_of({0, 0, 0, 1}));
  }
}

TEST_P(Backward, AStrideOfZeroRepeatsOneRow) {
  const OwnedTransposed owned = backend.transpose(csr_bags({1, 1, 4}, {0, 2, 3}), 6, Mode::sum);
  const DeviceMatrix one_row(backend.where, rows_of({1}));
  const Matrix<float> grad_output{one_row.as<float>().data, 2, 4, 0};
  const DeviceMatrix out(backend.where, 6, 4);
  backend.run(backward_scratch_bytes(grad_output, 3),
              [&](const auto& device) { backward(device, grad_output, owned.t, out.view()); });
  EXPECT_EQ(out.read(), rows_of({0, 2, 0, 0, 1, 0}));
}

}  // namespace
}  // namespace cuembed::test

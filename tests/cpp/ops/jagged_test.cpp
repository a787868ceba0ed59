#include "support/backend.hpp"

namespace cuembed::test {
namespace {

CUEMBED_TEST_SUITE(Jagged, Where::cpu, Where::gpu);

/// The sequences of a dense array, as the rows of one matrix.
struct Padding {
  std::int64_t batch;
  std::int64_t length;
  bool is_time_major = false;

  std::int64_t row(std::int64_t sequence, std::int64_t step) const {
    return is_time_major ? step * batch + sequence : sequence * length + step;
  }

  OutDense of(const DeviceMatrix& rows) const {
    OutMatrix first = rows.view();
    const std::int64_t stride = first.stride;
    first.rows = length;
    first.stride = row(0, 1) * stride;
    return {first, batch, row(1, 0) * stride};
  }
};

void expect_reference(const Backend& backend, Padding padding, std::int64_t width, Format format) {
  const Integers cuts = random_batch(Bags::Layout::csr, padding.batch, 4, 1).cuts;
  const std::int64_t total = cuts.back();
  const Dense dense = random_matrix(padding.batch * padding.length, width, format);
  const Dense values = random_matrix(total, width, format, 2);
  Dense padded = rows_of(Numbers(dense.rows, -2), width);
  Dense unpadded{total, width};
  Integers ids;
  for (std::int64_t b = 0; b < padding.batch; ++b) {
    ids.resize(cuts[b + 1], b);
    for (std::int64_t step = 0; step < std::min(cuts[b + 1] - cuts[b], padding.length); ++step) {
      for (std::int64_t c = 0; c < width; ++c) {
        padded.at(padding.row(b, step), c) = values.at(cuts[b] + step, c);
        unpadded.at(cuts[b] + step, c) = dense.at(padding.row(b, step), c);
      }
    }
  }

  const Where where = backend.where;
  const DeviceIntegers offsets(where, cuts, width % 2 == 0);
  const DeviceIntegers found(where, total, width % 3 == 0);
  const DeviceMatrix dense_in(where, dense);
  const DeviceMatrix values_in(where, values);
  const DeviceMatrix dense_out(where, dense.rows, width, format);
  const DeviceMatrix searched(where, total, width, format);
  const DeviceMatrix by_ids(where, total, width, format);
  backend.run(0, [&](const auto& device) {
    bag_ids(device, offsets.input(), padding.batch, found.view(), total);
    dense_to_jagged(device, padding.of(dense_in), offsets.input(), by_ids.view(), found.input());
    dense_to_jagged(device, padding.of(dense_in), offsets.input(), searched.view());
    jagged_to_dense(device, values_in.view(), offsets.input(), padding.of(dense_out), -2);
  });
  SCOPED_TRACE(std::string(name_of(format.dtype)) + " of width " + std::to_string(width));
  EXPECT_EQ(found.read(), ids);
  EXPECT_EQ(searched.read(), unpadded);
  EXPECT_EQ(by_ids.read(), unpadded);
  EXPECT_EQ(dense_out.read(), padded);
}

TEST_P(Jagged, CutsAndPadsAtAnyWidthInEachType) {
  for (const DType dtype : all_dtypes) {
    for (const std::int64_t width : {1, 2, 3, 8, 50, 129}) {
      expect_reference(backend, {10 + 300 / width, 5}, width, {dtype});
    }
  }
}

TEST_P(Jagged, TakesStridedMisalignedAndTimeMajorArrays) {
  for (const DType dtype : all_dtypes) {
    expect_reference(backend, {40, 5}, 16, {dtype, 3, 1});
    expect_reference(backend, {40, 5, true}, 16, {dtype, 8});
  }
}

TEST_P(Jagged, WildOffsetsAreReportedAndLeadNowhere) {
  const Padding padding{3, 2};
  const DeviceIntegers offsets(backend.where, {0, 40, 1, 3}, true);
  const DeviceMatrix values = DeviceMatrix::guarded(backend.where, rows_of({1, 1, 1}));
  const DeviceMatrix dense = DeviceMatrix::guarded(backend.where, rows_of(Numbers(6, 1)));
  const auto reports = [&](const auto& call) {
    return backend.throws<std::invalid_argument>("offset 40 at position 1",
                                                 [&] { backend.run(0, call); });
  };
  EXPECT_TRUE(reports([&](const auto& device) {
    jagged_to_dense(device, values.view(), offsets.input(), padding.of(dense), 1);
  }));
  // Anything read from outside would be NaN.
  EXPECT_EQ(dense.read(), rows_of(Numbers(6, 1)));
  EXPECT_TRUE(reports([&](const auto& device) {
    dense_to_jagged(device, padding.of(dense), offsets.input(), values.view());
  }));
  for (const double x : values.read().values) EXPECT_TRUE(x == 0 || x == 1);
}

TEST_P(Jagged, KeepsTheNewestIdsAndPadsOnTheLeft) {
  const Where where = backend.where;
  constexpr std::int64_t large = INT64_MAX - 2;
  const DeviceIntegers offsets(where, {0, 3, 3, 4}, false);
  const DeviceIntegers ids(where, {1, 2, large, -1}, true);
  const DeviceIntegers padded(where, 6, true);
  const DeviceIntegers back(where, 4, true);
  const auto data = [](const DeviceIntegers& array) {
    return static_cast<std::int64_t*>(array.view().data);
  };
  const cuembed::Dense<std::int64_t> dense{data(padded), 3, 2, 1};
  const Window newest{Keep::last, PaddingSide::left};
  backend.run(0, [&](const auto& device) {
    jagged_to_dense(device, Matrix<const std::int64_t>{data(ids), 4, 1}, offsets.input(), dense, -7,
                    newest);
    dense_to_jagged(device, dense, offsets.input(), Matrix<std::int64_t>{data(back), 4, 1}, nullptr,
                    newest);
  });
  EXPECT_EQ(padded.read(), (Integers{2, large, -7, -7, -7, -1}));
  EXPECT_EQ(back.read(), (Integers{0, 2, large, -1}));
}

TEST(JaggedArguments, AreRefusedByName) {
  const Backend backend(Where::cpu);
  float numbers[32] = {};
  double wide[8] = {};
  const int offsets[] = {0, 1, 2};
  const Matrix<float> values{numbers, 2, 2};
  const auto refuses = [&](const std::string& text, InIntegers cuts, const OutDense& dense) {
    return backend.throws<std::invalid_argument>(
        text, [&] { jagged_to_dense(Cpu{}, values, cuts, dense); });
  };
  using Floats = cuembed::Dense<float>;
  EXPECT_TRUE(refuses("offsets is null", nullptr, Floats{numbers + 4, 2, 2, 2}));
  EXPECT_TRUE(refuses("dense is null", offsets, Floats{nullptr, 2, 2, 2}));
  EXPECT_TRUE(refuses("values is 2 x 2, expected 2 x 3", offsets, Floats{numbers + 4, 2, 2, 3}));
  EXPECT_TRUE(refuses("different types", offsets, cuembed::Dense<double>{wide, 2, 2, 2}));
  EXPECT_TRUE(refuses("rows of dense overlap", offsets, Floats{numbers + 4, 2, 2, 2, 2, 3}));
  EXPECT_TRUE(refuses("dense overlaps values", offsets, Floats{numbers + 3, 2, 2, 2}));
  EXPECT_TRUE(refuses("dense overlaps values", offsets, Floats{numbers + 8, 2, 2, 2, 2, -8}));
}

}  // namespace
}  // namespace cuembed::test

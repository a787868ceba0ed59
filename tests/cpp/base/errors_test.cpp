// Bad indices, offsets and bag ids, which only the kernels can see.
#include <stdexcept>

#include "support/backend.hpp"
#include "support/reference.hpp"

namespace cuembed::test {
namespace {

CUEMBED_TEST_SUITE(Errors, Where::cpu, Where::gpu);
CUEMBED_TEST_SUITE(RecordedErrors, Where::gpu);

/// Every operation that reads the batch must name itself and the fault, and leave the back end fit
/// for the next call.
template <class Error>
void expect_fault(const Backend& backend, const Batch& batch, const std::string& fault) {
  const Dense table = counting_table();
  for (const Mode mode : all_modes) {
    if (mode == Mode::concat && batch.layout != Bags::Layout::fixed) continue;
    SCOPED_TRACE(testing::Message() << fault << ", mode " << static_cast<int>(mode));
    const Dense grad_output{batch.output_rows(mode), table.width};
    EXPECT_TRUE(
        backend.throws<Error>("forward: " + fault, [&] { backend.forward(table, batch, mode); }));
    EXPECT_TRUE(backend.throws<Error>("forward: " + fault,
                                      [&] { backend.forward_and_transpose(table, batch, mode); }));
    if (mode == Mode::max) continue;
    EXPECT_TRUE(backend.throws<Error>("transpose: " + fault,
                                      [&] { backend.transpose(batch, table.rows, mode); }));
    EXPECT_TRUE(backend.throws<Error>(
        "weights_grad: " + fault, [&] { backend.weights_grad(grad_output, table, batch, mode); }));
  }
  EXPECT_EQ(backend.forward(table, one_bag({1}), Mode::sum), rows_of({2}));
}

TEST_P(Errors, ABadIndexIsNamedWithItsPosition) {
  for (const std::int64_t bad : {6, -2}) {
    for (const Batch& batch :
         {one_bag({1, bad}), csr_bags({1, bad}, {0, 1, 2}), coo_bags({1, bad}, {1, 0}, 2)}) {
      expect_fault<std::out_of_range>(backend, batch,
                                      "index " + std::to_string(bad) + " at position 1");
    }
  }
}

TEST_P(Errors, AnIndexPast32BitsDoesNotWrap) {
  Batch batch = one_bag({4294967297});
  batch.int64_indices = true;
  expect_fault<std::out_of_range>(backend, batch, "index 4294967297 at position 0");
}

TEST_P(Errors, OneBadIndexAmongManyIsFound) {
  Batch batch = random_batch(Bags::Layout::csr, 10000, 9, 6);
  batch.indices[77777] = 6;
  expect_fault<std::out_of_range>(backend, batch, "index 6 at position 77777");
}

TEST_P(Errors, BadOffsetsAreNamed) {
  const std::pair<Integers, const char*> cases[] = {
      {{0, 40, 1, 3}, "offset 40 at position 1 is out of range"},
      {{0, -1, 1, 3}, "offset -1 at position 1 is out of range"},
      {{0, 4294967297, 1, 3}, "offset 4294967297 at position 1 is out of range"},
      {{0, 2, 1, 3}, "offset 1 at position 2 is below"},
      {{1, 2, 3}, "offset 1 at position 0 is not 0"},
      {{0, 1, 2}, "offset 2 at position 2 is the last"},
      {{0}, "offset 0 at position 0 is the last"}};
  for (const auto& [offsets, fault] : cases) {
    Batch batch = csr_bags({0, 1, 2}, offsets);
    batch.int64_cuts = true;
    expect_fault<std::invalid_argument>(backend, batch, fault);
  }
}

TEST_P(Errors, ScrambledOffsetsLeadNowhere) {
  Batch batch = random_batch(Bags::Layout::csr, 20000, 3, 6);
  batch.cuts = random_batch(Bags::Layout::fixed, 20001, 1, 90000).indices;
  expect_fault<std::invalid_argument>(backend, batch, "offset ");
}

TEST_P(Errors, ABadBagIdIsNamed) {
  for (const std::int64_t bad : {2, -1}) {
    expect_fault<std::invalid_argument>(backend, coo_bags({0, 1, 2}, {1, 0, bad}, 2),
                                        "bag id " + std::to_string(bad) + " at position 2");
  }
}

TEST_P(Errors, TooSmallACapacityIsReported) {
  const OwnedTransposed owned = backend.transpose(one_bag({4, 1, 3}), 6, Mode::sum);
  for (const std::int64_t capacity : {0, 2}) {
    EXPECT_TRUE(backend.throws<std::invalid_argument>(
        "3 distinct rows, but its capacity is " + std::to_string(capacity),
        [&] { EXPECT_TRUE(backend.backward_compressed(rows_of({1}), owned, capacity).faulty); }));
  }
}

TEST_P(RecordedErrors, ABadIndexCountsAsAbsentAndMarksWhatItMade) {
  const Batch batch = csr_bags({1, 6, 3}, {0, 2, 3});
  const OwnedTransposed owned = backend.forward_and_transpose(counting_table(), batch, Mode::mean);
  EXPECT_THROW(backend.throw_if_pending(), std::out_of_range);
  EXPECT_EQ(owned.output, rows_of({2, 4}));
  EXPECT_NE(owned.summary().faulty, 0);

  const Sparse sparse = backend.backward_compressed(rows_of({1, 1}), owned, 3);
  EXPECT_EQ(sparse.rows, (Integers{1, 3, -1}));
  EXPECT_EQ(sparse.values, rows_of({1, 1, 0}));
  EXPECT_TRUE(sparse.faulty);
}

TEST_P(RecordedErrors, AFaultThatNobodyCollectsIsPrinted) {
  testing::internal::CaptureStderr();
  Backend(Where::gpu).forward(counting_table(), one_bag({7}), Mode::sum);
  EXPECT_NE(testing::internal::GetCapturedStderr().find("never collected: forward: index 7"),
            std::string::npos);
}

TEST_P(RecordedErrors, TheFirstFaultIsKeptUntilItIsThrown) {
  backend.forward(counting_table(), one_bag({7}), Mode::sum);
  backend.forward(counting_table(), one_bag({8}), Mode::sum);
  EXPECT_TRUE(backend.throws<std::out_of_range>("index 7", [] {}));
  EXPECT_NO_THROW(backend.throw_if_pending());
}

TEST_P(RecordedErrors, EachStreamHasItsOwnRecord) {
  const Backend other(Where::gpu);
  other.forward(counting_table(), one_bag({7}), Mode::sum);
  EXPECT_NO_THROW(backend.throw_if_pending());
  EXPECT_THROW(other.throw_if_pending(), std::out_of_range);
}

}  // namespace
}  // namespace cuembed::test

#include <algorithm>

#include "support/backend.hpp"
#include "support/reference.hpp"
#include "support/tuning.hpp"

namespace cuembed::test {
namespace {

CUEMBED_TEST_SUITE(Transpose, Where::cpu, Where::gpu);

void expect_reference(const Backend& backend, const OwnedTransposed& owned, const Batch& batch) {
  const std::int64_t num_rows = owned.t.num_rows();
  std::vector<Entry> entries = reference::entries(batch, owned.t.mode(), num_rows);
  std::stable_sort(entries.begin(), entries.end(),
                   [](const Entry& a, const Entry& b) { return a.row < b.row; });
  const TransposeSummary summary = owned.summary();
  ASSERT_EQ(summary.entries, static_cast<int>(entries.size()));
  EXPECT_EQ(summary.distinct_rows,
            static_cast<int>(reference::distinct_rows(batch, num_rows).size()));
  EXPECT_EQ(summary.faulty, 0);

  const Coo coo = backend.to_coo(owned);
  for (std::size_t i = 0; i < entries.size(); ++i) {
    ASSERT_EQ(coo.rows[i], entries[i].row) << "entry " << i;
    ASSERT_EQ(coo.bag_ids[i], entries[i].bag) << "entry " << i;
    ASSERT_NEAR(coo.weights[i], entries[i].factor, 1e-12 * entries[i].factor) << "entry " << i;
  }
}

TEST_P(Transpose, IsSortedByRowAndStable) {
  const Batch batch = weighted(csr_bags({4, 1, 4, 4, 0}, {0, 3, 3, 5}), {10, 20, 30, 40, 50});
  const OwnedTransposed owned = backend.transpose(batch, 6, Mode::sum);
  const Coo coo = backend.to_coo(owned);
  EXPECT_EQ(coo.rows, (Integers{0, 1, 4, 4, 4}));
  EXPECT_EQ(coo.bag_ids, (Integers{2, 0, 0, 0, 2}));
  EXPECT_EQ(coo.weights, (Numbers{50, 20, 10, 30, 40}));
  EXPECT_EQ(owned.t.num_rows(), 6);
  EXPECT_EQ(owned.t.output_rows(), 3);
  EXPECT_EQ(owned.t.nnz(), 5);
}

TEST_P(Transpose, MatchesTheReferenceAloneAndFromForward) {
  const Dense table = random_matrix(700, 2);
  for (const Scenario& s : scenarios(523, 11, 700)) {
    SCOPED_TRACE(s.name);
    const OwnedTransposed both = backend.forward_and_transpose(table, s.batch, s.mode);
    EXPECT_EQ(both.output, backend.forward(table, s.batch, s.mode));
    expect_reference(backend, both, s.batch);
    if (s.mode != Mode::max) {
      expect_reference(backend, backend.transpose(s.batch, 700, s.mode), s.batch);
    }
  }
}

// The GPU sorts in one block, in a cluster, or in a grid with short or long tiles, or with many.
TEST_P(Transpose, TakesAnyNumberOfIndices) {
  for (const std::int64_t nnz : {0, 1, 31, 32, 33, 2048, 2049, 40960, 40961, 600001, 2200007}) {
    SCOPED_TRACE(nnz);
    const Batch batch = random_batch(Bags::Layout::csr, nnz, 1, 100000);
    expect_reference(backend, backend.transpose(batch, 100000, Mode::sum), batch);
  }
}

TEST_P(Transpose, SortsEveryBitOfTheRowCount) {
  for (const std::int64_t bags : {500, 1000, 15000}) {
    for (const std::int64_t num_rows : Integers{1, 2, 255, 256, 257, 65536, 1 << 24, 4294967294}) {
      SCOPED_TRACE(testing::Message() << bags << " bags, " << num_rows << " rows");
      Batch batch = random_batch(Bags::Layout::fixed, bags, 3, num_rows);
      batch.int64_indices = true;
      batch.padding_idx = batch.indices[5] = batch.indices.back() = -1;
      batch.indices[9] = num_rows - 1;
      expect_reference(backend, backend.transpose(batch, num_rows, Mode::sum), batch);
    }
  }
}

// Beside a large forward, the GPU keeps more of a sort in one cluster.
TEST_P(Transpose, IsTheSameBesideAForwardOfWideRows) {
  const Dense table = random_matrix(300, 128);
  for (const std::int64_t bags : {1024, 2047, 2049}) {
    SCOPED_TRACE(bags);
    const Batch batch = random_batch(Bags::Layout::fixed, bags, 64, 300);
    expect_reference(backend, backend.forward_and_transpose(table, batch, Mode::sum), batch);
  }
}

TEST_P(Transpose, KeepsWeightsOfEachTypeExactly) {
  for (const DType dtype : all_dtypes) {
    const Batch batch = randomly_weighted(random_batch(Bags::Layout::fixed, 9, 5, 20), dtype);
    expect_reference(backend, backend.transpose(batch, 20, Mode::sum), batch);
  }
}

TEST_P(Transpose, NeverRereadsItsInput) {
  DeviceBags bags(backend.where, csr_bags({5, 2, 3}, {0, 1, 3}));
  OwnedTransposed owned{Memory::workspace(backend.where, transposed_bytes(bags.view, Mode::mean))};
  backend.run(transpose_scratch_bytes(bags.view, Mode::mean), [&](const auto& device) {
    owned.t = transpose(device, bags.view, 6, Mode::mean, owned.storage.buffer());
  });
  bags.indices.write({0, 0, 0});
  bags.cuts.write({0, 3, 3});
  EXPECT_EQ(backend.backward(rows_of({1, 4}), owned), rows_of({0, 0, 2, 2, 0, 1}));
}

// Each of the GPU's sort kernels on few blocks and keys, which compute-sanitizer gets through soon.
CUEMBED_TEST_SUITE(SmallSort, Where::gpu);

void expect_small_sort(const Backend& backend, int keys, int block_items) {
  const ChangedTuning small([&](auto& tuning) {
    tuning.sort.one_cluster = 4096;
    tuning.sort.grid_block_items = block_items;
  });
  for (const auto layout : {Bags::Layout::csr, Bags::Layout::coo}) {
    const Batch batch = randomly_weighted(random_batch(layout, keys / 4, 4, 100000));
    expect_reference(backend, backend.transpose(batch, 100000, Mode::mean), batch);
  }
}

TEST_P(SmallSort, InOneBlock) { expect_small_sort(backend, 1500, 512); }
TEST_P(SmallSort, InACluster) { expect_small_sort(backend, 3500, 512); }
TEST_P(SmallSort, InAGridOfShortTiles) { expect_small_sort(backend, 10000, 512); }
TEST_P(SmallSort, InAGridOfLongTiles) { expect_small_sort(backend, 14000, 6000); }
TEST_P(SmallSort, InAGridWithSeveralTilesEach) { expect_small_sort(backend, 38000, 18000); }

}  // namespace
}  // namespace cuembed::test

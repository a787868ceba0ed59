#include "support/device_set.hpp"
#include "support/tuning.hpp"

namespace cuembed::test {
namespace {

using Layout = Bags::Layout;

CUEMBED_TEST_SUITE(Sets, Where::cpu, Where::gpu);

std::vector<TableStart> table_starts(const OwnedTransposed& owned, std::size_t tables) {
  std::vector<TableStart> starts(tables + 1);
  owned.storage.read(starts.data(), starts.size() * sizeof(TableStart),
                     reinterpret_cast<const char*>(owned.t.table_starts()) - owned.storage.data());
  return starts;
}

/// With room to spare in every other table, and none in the rest.
void expect_compressed(const DeviceSet& set, const Dense& grad_output, const OwnedTransposed& owned,
                       const std::vector<TableGradient>& expected) {
  const std::vector<TableStart> starts = table_starts(owned, expected.size());
  Integers capacities;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    const auto count = static_cast<std::int64_t>(expected[i].rows.size());
    EXPECT_EQ(starts[i + 1].rows_before - starts[i].rows_before, count);
    capacities.push_back(count + (i % 2 == 0 ? 3 : 0));
  }
  const std::vector<Sparse> sparse = set.backward_compressed(grad_output, owned, capacities);
  for (std::size_t i = 0; i < expected.size(); ++i) {
    Integers rows = expected[i].rows;
    EXPECT_EQ(sparse[i].count, static_cast<std::int64_t>(rows.size()));
    EXPECT_FALSE(sparse[i].faulty);
    Expected values = expected[i].sums.select(rows);
    for (Dense* part : {&values.exact, &values.magnitude, &values.terms}) {
      part->rows = capacities[i];
      part->values.resize(part->rows * part->width);
    }
    rows.resize(capacities[i], -1);
    EXPECT_EQ(sparse[i].rows, rows);
    EXPECT_TRUE(matches(sparse[i].values, values, grad_output.format.dtype)) << "table " << i;
  }
}

void expect_gradients(const DeviceSet& set, const Model& model, const Dense& grad_output,
                      const OwnedTransposed& owned, std::vector<TableGradient> expected) {
  expect_compressed(set, grad_output, owned, expected);
  const std::vector<Dense> full = set.backward(grad_output, owned);
  const std::vector<Dense> added = set.backward_accumulate(grad_output, owned, model.tables);
  for (std::size_t i = 0; i < expected.size(); ++i) {
    Expected& sums = expected[i].sums;
    EXPECT_TRUE(matches(full[i], sums, grad_output.format.dtype)) << "table " << i;
    const Dense& start = model.tables[i];
    for (std::int64_t row = 0; row < start.rows; ++row) {
      for (std::int64_t column = 0; column < start.width; ++column) {
        sums.add(row, column, start.at(row, column));
      }
    }
    EXPECT_TRUE(matches(added[i], sums, grad_output.format.dtype)) << "added to table " << i;
  }
}

void expect_every_call_matches(const Backend& backend, const Model& model, const Batch& batch) {
  const Format format = model.tables[0].format;
  const DeviceSet set(backend, model);
  const Expected output = reference::forward(model, batch);
  EXPECT_TRUE(matches(set.forward(batch), output, format.dtype));
  const OwnedTransposed owned = set.forward_and_transpose(batch);
  EXPECT_TRUE(matches(owned.output, output, format.dtype));

  const Dense grad_output = random_matrix(output.exact.rows, output.exact.width, format, 9);
  expect_gradients(set, model, grad_output, owned, reference::backward(grad_output, model, batch));
  if (!model.has(Mode::max)) {
    EXPECT_EQ(set.backward(grad_output, set.transpose(batch)), set.backward(grad_output, owned));
  }
}

void expect_every_shape_matches(const Backend& backend, const std::vector<Mode>& modes) {
  for (const Shapes& shapes : awkward_shapes()) {
    const Model model = random_model(shapes, modes);
    for (const Layout layout : all_layouts) {
      if (layout == Layout::coo && model.has(Mode::concat)) continue;
      SCOPED_TRACE(testing::Message() << shapes.name << ", layout " << static_cast<int>(layout));
      expect_every_call_matches(backend, model, random_batch(model, layout, 2, 3));
      Batch batch = random_batch(model, layout, 70, 5);
      if (!model.has(Mode::max)) batch = randomly_weighted(batch);
      batch.padding_idx = 1;
      batch.int64_indices = batch.int64_cuts = true;
      expect_every_call_matches(backend, model, batch);
    }
  }
}

TEST_P(Sets, SumsAndMeansMatchTheReference) {
  expect_every_shape_matches(backend, {Mode::sum, Mode::mean});
}

TEST_P(Sets, MaximaAmongOtherModesMatchTheReference) {
  expect_every_shape_matches(backend, {Mode::max, Mode::mean, Mode::max, Mode::sum});
}

TEST_P(Sets, SequencesMatchTheReference) { expect_every_shape_matches(backend, {Mode::concat}); }

// It has few calls, so that racecheck gets through the joins of both short and long bags.
TEST_P(Sets, AFewBagsThatCrossBlocksMatchTheReference) {
  const Model model = random_model({"", {8, 64, 16}, {DType::float16}}, {Mode::sum, Mode::mean});
  for (const std::int64_t length : {3, 150, 2000}) {
    expect_every_call_matches(backend, model,
                              random_batch(model, Layout::csr, 1 + 600 / length, length));
  }
}

TEST_P(Sets, ALargeBatchMatchesTheReference) {
  // In float64, which shows one lost term among thousands.
  const Model model =
      random_model({"", {2, 70, 8}, {DType::float64}}, {Mode::sum, Mode::mean, Mode::max});
  for (const Layout layout : all_layouts) {
    expect_every_call_matches(backend, model, random_batch(model, layout, 4000, 7));
  }
}

TEST_P(Sets, ABatchMayHaveNoSamplesOrNoIndices) {
  for (const Mode mode : all_modes) {
    const Model model = random_model(awkward_shapes()[0], {mode});
    for (const Layout layout : all_layouts) {
      if (layout == Layout::coo && mode == Mode::concat) continue;
      for (const std::int64_t size : {0, 3}) {
        expect_every_call_matches(backend, model, random_batch(model, layout, size, 0));
      }
    }
  }
}

TEST_P(Sets, PartialOffsetsSkipIndicesAtBothEnds) {
  for (const Mode mode : all_modes) {
    const Model model = random_model(awkward_shapes()[0], {mode});
    Batch batch = csr_bags({999, 60, 3, 200, 6, 3, 0, 999}, {1, 3, 4, 5, 6, 7});
    batch.partial = true;
    expect_every_call_matches(backend, model, batch);
  }
}

TEST_P(Sets, MoreTablesThanOneLaunchCanDescribeMatchTheReference) {
  Model model;
  for (int i = 0; i < 700; ++i) {
    model.tables.push_back(random_matrix(1 + i % 5, 1 + i % 7, {}, i));
    model.features.push_back({699 - i, all_modes[i % 3]});
  }
  expect_every_call_matches(backend, model, random_batch(model, Layout::csr, 2, 2));
}

TEST(SetPadding, EachTableHasItsOwn) {
  float rows[] = {1, 10, 100};
  const Matrix<float> table{rows, 3, 1};
  std::vector<char> storage(table_set_bytes(2, 2));
  const TableSet<float> set(Cpu{}, {table, table}, {{0, Mode::sum}, {1, Mode::mean}},
                            {storage.data(), storage.size()}, {std::nullopt, 0});
  const int indices[] = {0, 1, 0, 2};
  FixedBags bags{indices, 2, 2};
  float pooled[2] = {};
  const Matrix<float> out{pooled, 1, 2};
  forward(Cpu{}, set, bags, out);
  EXPECT_EQ(pooled[0], 11);
  EXPECT_EQ(pooled[1], 100);
  bags.padding_idx = 1;
  EXPECT_THROW(forward(Cpu{}, set, bags, out), std::invalid_argument);
}

TEST_P(Sets, SortedTableByTableMatchTheReferenceWithinTheirScratch) {
  const ChangedTuning by_table([](auto& tuning) {
    tuning.table_sort = {1, 1, 0, 100};
    tuning.overlap.max_set_keys = 0;
  });
  Model model;
  for (const std::int64_t rows : {700, 3, 300, 9}) {
    model.tables.push_back(whole_numbers(rows, 4, {DType::float32}, rows));
  }
  // The third table's entries fit in one tile, and the first's take several.
  model.features = {{0, Mode::sum}, {2, Mode::sum}, {0, Mode::max}, {1, Mode::sum}, {0, Mode::sum}};
  const DeviceSet set(backend, model);
  const Dense grad_output = whole_numbers(500, model.output_width(), {DType::float32});
  for (const Layout layout : {Layout::fixed, Layout::csr}) {
    const Batch batch = random_batch(model, layout, 500, 7);
    const OwnedTransposed owned = set.forward_and_transpose(batch);
    expect_gradients(set, model, grad_output, owned,
                     reference::backward(grad_output, model, batch));
  }
}

}  // namespace
}  // namespace cuembed::test

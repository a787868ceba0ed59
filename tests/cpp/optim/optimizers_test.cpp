#include <numeric>

#include "support/device_set.hpp"

namespace cuembed::test {
namespace {

using Layout = Bags::Layout;

CUEMBED_TEST_SUITE(Optimizers, Where::cpu, Where::gpu);

constexpr double lr = DeviceOptimizer::first_lr;
constexpr AnyRule all_rules[] = {Sgd{},           Sgd{0, 0.25},        Sgd{0.75, 0.25},
                                 Adagrad{0.0625}, RowwiseAdagrad{0.5}, Adam{0.8, 0.9, 0.125, 0.5}};

/// The tables' own format and then, for 16-bit ones, float32.
Format gradient_format(const Model& model, int step) {
  Format format = model.tables[0].format;
  if (step == 1 && format.dtype != DType::float64) format.dtype = DType::float32;
  return format;
}

/// Two steps, so that the second meets state.
void expect_steps_match(const Backend& backend, Model model, const Batch& batch,
                        const AnyRule& rule) {
  SCOPED_TRACE(testing::Message() << "rule " << rule.index() << ", layout "
                                  << static_cast<int>(batch.layout));
  const DeviceSet set(backend, model);
  const DeviceOptimizer optimizer(set, rule);
  for (int step = 0; step < 2; ++step) {
    const Trained before = optimizer.read();
    model.tables = before.tables;
    const OwnedTransposed owned =
        model.tables.size() > 1
            ? set.forward_and_transpose(batch)
            : backend.forward_and_transpose(model.tables[0], batch, model.features[0].mode);
    const Dense grad_output = whole_numbers(model.output_rows(batch), model.output_width(),
                                            gradient_format(model, step), step);
    optimizer.step(grad_output, owned);
    EXPECT_TRUE(is_update(optimizer.read(), before, rule, lr,
                          reference::backward(grad_output, model, batch)));
  }
}

/// The tables take turns at a dense gradient and one with duplicates and skipped rows.
void expect_applied_gradients_match(const Backend& backend, const Model& model, std::int64_t count,
                                    const AnyRule& rule) {
  SCOPED_TRACE(testing::Message() << "rule " << rule.index() << ", " << count << " rows");
  const DeviceSet set(backend, model);
  const DeviceOptimizer optimizer(set, rule);
  for (int step = 0; step < 2; ++step) {
    std::vector<Stored> stored;
    std::vector<TableGradient> expected;
    for (const Dense& table : model.tables) {
      const bool is_dense = (stored.size() + step) % 2 == 1;
      Stored own{whole_numbers(is_dense ? table.rows : count, table.width,
                               gradient_format(model, step), step)};
      if (is_dense) {
        std::fill_n(own.values.values.begin(), table.width, 0);
      } else {
        Integers rows = random_batch(Layout::fixed, count, 1, table.rows).indices;
        for (std::size_t i = 0; i < rows.size(); i += 7) rows[i] = -1;
        own.rows = rows;
      }
      expected.push_back(reference::summed(own, table));
      stored.push_back(own);
    }
    const Trained before = optimizer.read();
    optimizer.apply(stored);
    EXPECT_TRUE(is_update(optimizer.read(), before, rule, lr, expected));
  }
}

Model lone_table(const Shapes& shapes, Mode mode) {
  return {{random_matrix(40, shapes.widths[1], shapes.format)}, {{0, mode}}};
}

// It has few calls, so that racecheck gets through each kind of update.
TEST_P(Optimizers, ASmallSetTakesStepsAndStoredGradients) {
  const Model model = random_model({"", {8, 264, 16}, {DType::float16}}, {Mode::sum});
  for (const AnyRule& rule : {all_rules[0], all_rules[4], all_rules[5]}) {
    expect_steps_match(backend, model, random_batch(model, Layout::fixed, 40, 4), rule);
    expect_applied_gradients_match(backend, model, 20, rule);
  }
}

TEST_P(Optimizers, EachRuleStepsASet) {
  for (const Shapes& shapes : awkward_shapes()) {
    SCOPED_TRACE(shapes.name);
    // Means over four indices keep the gradient exact.
    const Model model = random_model(shapes, {Mode::sum, Mode::mean});
    for (const AnyRule& rule : all_rules) {
      expect_steps_match(backend, model, random_batch(model, Layout::fixed, 40, 4), rule);
    }
  }
}

TEST_P(Optimizers, MaximaAndSequencesStepInEachLayout) {
  for (const Shapes& shapes : awkward_shapes()) {
    SCOPED_TRACE(shapes.name);
    const Model pooled = random_model(shapes, {Mode::max, Mode::sum, Mode::max});
    const Model sequences = random_model(shapes, {Mode::concat});
    for (const Layout layout : all_layouts) {
      const Batch batch = random_batch(pooled, layout, 30, 5);
      expect_steps_match(backend, pooled, batch, RowwiseAdagrad{});
      if (layout != Layout::coo) expect_steps_match(backend, sequences, batch, RowwiseAdagrad{});
    }
  }
}

TEST_P(Optimizers, EachRuleAppliesStoredGradients) {
  for (const Shapes& shapes : awkward_shapes()) {
    SCOPED_TRACE(shapes.name);
    const Model model = random_model(shapes, {Mode::sum});
    for (const AnyRule& rule : all_rules) expect_applied_gradients_match(backend, model, 150, rule);
  }
}

TEST_P(Optimizers, ALoneTableNeedsNoSet) {
  for (const Shapes& shapes : awkward_shapes()) {
    SCOPED_TRACE(shapes.name);
    for (const Mode mode : all_modes) {
      const Model model = lone_table(shapes, mode);
      expect_steps_match(backend, model, random_batch(model, Layout::fixed, 50, 4),
                         RowwiseAdagrad{});
    }
    expect_applied_gradients_match(backend, lone_table(shapes, Mode::sum), 150, Adam{});
  }
}

TEST_P(Optimizers, RowsNamedThousandsOfTimesAreUpdatedOnce) {
  for (const Shapes& shapes : {Shapes{"", {8, 64, 16}, {DType::float16}},
                               Shapes{"", {4, 132, 8}, {}}, Shapes{"", {1, 35, 3}, {}}}) {
    const Model model = random_model(shapes, {Mode::sum});
    for (const AnyRule& rule : {all_rules[2], all_rules[4]}) {
      expect_steps_match(backend, model, random_batch(model, Layout::csr, 1500, 10), rule);
      expect_applied_gradients_match(backend, lone_table(shapes, Mode::sum), 10000, rule);
    }
  }
}

TEST_P(Optimizers, AnEmptyBatchOnlyCountsTheStep) {
  const Model model = random_model(awkward_shapes()[4], {Mode::sum, Mode::mean, Mode::max});
  for (const AnyRule& rule : {all_rules[4], all_rules[5]}) {
    for (const std::int64_t size : {0, 3}) {
      expect_steps_match(backend, model, random_batch(model, Layout::csr, size, 0), rule);
    }
    expect_applied_gradients_match(backend, model, 0, rule);
  }
}

TEST_P(Optimizers, StochasticRoundingDependsOnTheSeedAndNotOnAlignment) {
  constexpr std::int64_t rows = 32;
  constexpr std::int64_t width = 264;
  Integers each_row(rows);
  std::iota(each_row.begin(), each_row.end(), 0);
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    // Each weight falls from 1.5 by a quarter of the way to the next number.
    const double spacing = dtype == DType::float16 ? 0x1p-10 : 0x1p-7;
    const auto updated = [&](std::int64_t shift, std::int64_t seed) {
      const Dense table = rows_of(Numbers(rows, 1.5), width, {dtype, 0, shift});
      const DeviceSet set(backend, {{table}, {{0, Mode::sum}}});
      DeviceOptimizer optimizer(set, Sgd{}, seed);
      optimizer.set_lr(spacing / 4);
      optimizer.step(rows_of({1}, width), backend.transpose(one_bag(each_row), rows, Mode::sum));
      return optimizer.read().tables[0].values;
    };
    const Numbers weights = updated(0, 5);
    const auto fallen = std::count(weights.begin(), weights.end(), 1.5 - spacing);
    EXPECT_EQ(std::count(weights.begin(), weights.end(), 1.5), rows * width - fallen);
    EXPECT_NEAR(fallen, rows * width / 4.0, 5 * std::sqrt(rows * width * 3.0 / 16));
    for (const std::int64_t shift : {1, 2, 4}) EXPECT_EQ(updated(shift, 5), weights);
    EXPECT_NE(updated(0, 6), weights);
  }
}

}  // namespace
}  // namespace cuembed::test

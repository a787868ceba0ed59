// Bad data and bad arguments for sets of tables and optimizers. Neither may change anything.
#include <stdexcept>

#include "support/device_set.hpp"

namespace cuembed::test {
namespace {

using Layout = Bags::Layout;

CUEMBED_TEST_SUITE(SetErrors, Where::cpu, Where::gpu);

std::vector<Model> each_kind_of_model() {
  const std::vector<Shapes> shapes = awkward_shapes();
  return {random_model(shapes[0], {Mode::sum, Mode::mean}),
          random_model(shapes[3], {Mode::max, Mode::sum, Mode::mean}),
          random_model(shapes[2], {Mode::concat})};
}

/// On the GPU the step is queued behind the fault, before anyone has seen it.
template <class Error>
void expect_fault(const Backend& backend, const Model& model, const Batch& batch,
                  const std::string& fault) {
  if (batch.layout == Layout::coo && model.has(Mode::concat)) return;
  SCOPED_TRACE(testing::Message() << fault << ", layout " << static_cast<int>(batch.layout)
                                  << ", first mode " << static_cast<int>(model.features[0].mode));
  const DeviceSet set(backend, model);
  const DeviceOptimizer optimizer(set, RowwiseAdagrad{});
  const Trained before = optimizer.read();
  const Dense grad_output = whole_numbers(model.output_rows(batch), model.output_width(), {});
  EXPECT_TRUE(backend.throws<Error>("forward: " + fault, [&] { set.forward(batch); }));
  EXPECT_TRUE(backend.throws<Error>(
      "forward: " + fault, [&] { optimizer.step(grad_output, set.forward_and_transpose(batch)); }));
  if (!model.has(Mode::max)) {
    EXPECT_TRUE(backend.throws<Error>("transpose: " + fault,
                                      [&] { optimizer.step(grad_output, set.transpose(batch)); }));
  }
  EXPECT_TRUE(optimizer.read() == before);
}

TEST_P(SetErrors, ABadIndexIsNamedWithItsFeature) {
  for (const Model& model : each_kind_of_model()) {
    // Feature 2 has the table of 7 rows, so row 7 would be the next table's first.
    for (const std::int64_t bad : {7, -1}) {
      const Integers indices{0, 1, bad, 3, 4};
      const std::string fault = "index " + std::to_string(bad) + " at position 2, of feature 2,";
      for (const Batch& batch : {fixed_bags(indices, 5), csr_bags(indices, {0, 1, 1, 4, 4, 5}),
                                 coo_bags(indices, {4, 3, 2, 4, 2}, 5)}) {
        expect_fault<std::out_of_range>(backend, model, batch, fault);
      }
    }
  }
}

TEST_P(SetErrors, WildOffsetsAndBagIdsLeadNowhere) {
  for (const Model& model : each_kind_of_model()) {
    for (const Integers& offsets :
         {Integers{0, 1, 4294967298, 3, 4, 5}, Integers{0, -9, 2, 3, 4, 5},
          Integers{0, 5, 0, 5, 0, 5}, Integers{1, 1, 2, 3, 4, 5}, Integers{0, 1, 2, 3, 4, 4}}) {
      Batch batch = csr_bags({0, 1, 2, 3, 4}, offsets);
      batch.int64_cuts = true;
      expect_fault<std::invalid_argument>(backend, model, batch, "offset ");
    }
    // Indices that every table has, so that only the offsets are at fault.
    Batch scrambled = random_batch(Layout::csr, 5000, 3, 7);
    scrambled.cuts = random_batch(Layout::fixed, 5001, 1, 20000).indices;
    expect_fault<std::invalid_argument>(backend, model, scrambled, "offset ");
    for (const std::int64_t bad : {5, -1}) {
      expect_fault<std::invalid_argument>(backend, model, coo_bags({0, 1, 2}, {4, bad, 0}, 5),
                                          "bag id " + std::to_string(bad) + " at position 1");
    }
  }
}

TEST_P(SetErrors, OneBadStoredGradientStopsThemAll) {
  const DeviceSet set(backend, {{counting_table(), counting_table()}, {{0, Mode::sum}}});
  const DeviceOptimizer optimizer(set, Adam{});
  const Trained before = optimizer.read();
  const Stored good{rows_of({1, 2}), Integers{0, 5}};
  for (const std::int64_t bad : {6, -2}) {
    EXPECT_TRUE(backend.throws<std::out_of_range>(
        "apply: index " + std::to_string(bad) + " at position 1",
        [&] { optimizer.apply({good, {good.values, Integers{0, bad}}}); }));
  }
  optimizer.apply({good, {good.values, good.rows, true}});
  EXPECT_TRUE(optimizer.read() == before);
  optimizer.apply({good, good});
  EXPECT_EQ(optimizer.read().steps, 1);
}

TEST_P(SetErrors, TooSmallACapacityIsReported) {
  const DeviceSet set(backend,
                      {{counting_table(), counting_table()}, {{0, Mode::sum}, {1, Mode::sum}}});
  const OwnedTransposed owned = set.transpose(fixed_bags({1, 1, 1, 4, 0, 3}, 2));
  EXPECT_TRUE(backend.throws<std::invalid_argument>("3 distinct rows, but its capacity is 2", [&] {
    EXPECT_TRUE(set.backward_compressed(rows_of({1}, 8), owned, {1, 2})[1].faulty);
  }));
}

#define EXPECT_REFUSED(text, ...) \
  EXPECT_TRUE(backend.throws<std::invalid_argument>(text, [&] { __VA_ARGS__; }))

TEST_P(SetErrors, ImpossibleSetsAreRefused) {
  const std::vector<Dense> tables{counting_table(4), counting_table(8)};
  const auto make = [&](const std::vector<Feature>& features) {
    return DeviceSet(backend, {tables, features});
  };
  EXPECT_REFUSED("0 features", make({}));
  EXPECT_REFUSED("feature 1 names table 2", make({{0, Mode::sum}, {2, Mode::sum}}));
  EXPECT_REFUSED("feature 0 names table -1", make({{-1, Mode::sum}}));
  EXPECT_REFUSED("all features have it or none", make({{0, Mode::sum}, {0, Mode::concat}}));
  EXPECT_REFUSED("needs one width", make({{0, Mode::concat}, {1, Mode::concat}}));

  const DeviceMatrix table(backend.where, tables[0]);
  const Memory storage(backend.where, table_set_bytes(1, 1) / 2);
  EXPECT_REFUSED("storage has", backend.run(0, [&](const auto& device) {
    return void(TableSet<float>(device, {table.as<float>()}, {{0, Mode::sum}}, storage.buffer()));
  }));
}

TEST_P(SetErrors, WhatDoesNotFitTheSetIsRefused) {
  const std::vector<Dense> tables{counting_table(), counting_table()};
  const DeviceSet set(backend, {tables, {{0, Mode::sum}, {1, Mode::max}}});
  const DeviceSet swapped(backend, {tables, {{1, Mode::sum}, {0, Mode::max}}});
  const DeviceSet sequences(backend, {tables, {{0, Mode::concat}}});
  const Batch batch = fixed_bags({1, 2}, 2);
  EXPECT_REFUSED("no multiple of the 2 features", set.forward(fixed_bags({1, 2, 3}, 3)));
  EXPECT_REFUSED("weights", set.forward(weighted(batch, {1, 1})));
  EXPECT_REFUSED("only forward can make it", set.transpose(batch));
  EXPECT_REFUSED("takes no bag_ids", sequences.forward(coo_bags({1}, {0}, 1)));

  const OwnedTransposed owned = set.forward_and_transpose(batch);
  const Dense grad_output = rows_of({1}, 8);
  EXPECT_REFUSED("t was made for", swapped.backward(grad_output, owned));
  EXPECT_REFUSED("t was made for", backend.backward(grad_output, owned));
  EXPECT_REFUSED("t was made for",
                 set.backward(grad_output, backend.transpose(batch, 12, Mode::sum)));
  EXPECT_REFUSED("grad_output is 1 x 4, expected 1 x 8", set.backward(rows_of({1}), owned));
  EXPECT_REFUSED("1 gradients for 2 tables",
                 set.backward_accumulate(grad_output, owned, {tables[0]}));
  EXPECT_REFUSED("is 6 x 8, expected 6 x 4",
                 set.backward_accumulate(grad_output, owned, {tables[0], counting_table(8)}));
}

TEST_P(SetErrors, BadUpdatesAreRefused) {
  const Model model{{counting_table(), counting_table()}, {{0, Mode::sum}}};
  const DeviceSet set(backend, model);
  const DeviceOptimizer optimizer(set, Adagrad{});
  const Trained before = optimizer.read();
  EXPECT_REFUSED("beta1 is 1", DeviceOptimizer(set, Adam{1}).read());
  EXPECT_REFUSED("momentum is -1", DeviceOptimizer(set, Sgd{-1}).read());
  EXPECT_REFUSED("eps is nan", DeviceOptimizer(set, Adagrad{NAN}).read());
  EXPECT_REFUSED("1 gradients for 2 tables", optimizer.apply({{counting_table()}}));
  EXPECT_REFUSED("is 1 x 4, expected 6 x 4", optimizer.apply({{counting_table()}, {rows_of({1})}}));
  EXPECT_REFUSED("gradient 1 has another type",
                 optimizer.apply({{counting_table()}, {counting_table(4, {DType::float16})}}));

  const OwnedTransposed owned = set.transpose(one_bag({1}));
  const DeviceMatrix upstream(backend.where, rows_of({1}, 4, {DType::float64}));
  const Matrix<float> grad_output = upstream.as<float>();
  const auto step_with = [&](const Optimizer<Adagrad>& changed, auto gradient) {
    backend.run(step_scratch_bytes(set.as<float>(), gradient, 1), [&](const auto& device) {
      step(device, changed, set.as<float>(), gradient, owned.t);
    });
  };
  const Optimizer<Adagrad> good = optimizer.with(Adagrad{});
  EXPECT_REFUSED("state is null", step_with({{}, nullptr, good.lr, good.step_count}, grad_output));
  EXPECT_REFUSED("not aligned",
                 step_with({{}, good.state + 1, good.lr, good.step_count}, grad_output));
  EXPECT_REFUSED("is null", step_with({{}, good.state, nullptr, good.step_count}, grad_output));
  EXPECT_REFUSED("is null", step_with({{}, good.state, good.lr, nullptr}, grad_output));
  EXPECT_REFUSED("its table's type", step_with(good, upstream.as<double>()));
  EXPECT_REFUSED("the state overlaps grad_output",
                 step_with(good, Matrix<float>{good.state, 1, 4}));
  EXPECT_TRUE(optimizer.read() == before);
}

}  // namespace
}  // namespace cuembed::test

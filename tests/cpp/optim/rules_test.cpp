// What a rule declares of its state, and the rules that start it at other values than zeros.
#include "cuembed/optimizers.hpp"
#include "support/backend.hpp"
#include "support/model.hpp"

namespace cuembed::test {
namespace {

CUEMBED_TEST_SUITE(Rules, Where::cpu, Where::gpu);

TEST_P(Rules, StateOfBothKindsLiesPlanesFirstAndTableAfterTable) {
  const DeviceMatrix first(backend.where, random_matrix(3, 3));
  const DeviceMatrix second(backend.where, random_matrix(2, 8));
  const Memory storage(backend.where, table_set_bytes(2, 1));
  backend.run(0, [&](const auto& device) {
    const TableSet<float> set(device, {first.as<float>(), second.as<float>()}, {{0, Mode::sum}},
                              storage.buffer());
    const RowwiseAdam rule;
    EXPECT_EQ(state_floats(rule, set), 12 + 16 + 3 + 2);
    EXPECT_EQ(state_offset(rule, set, 0, 1), 12);
    EXPECT_EQ(state_offset(rule, set, 1, 0), 28);
    EXPECT_EQ(state_offset(rule, set, 1, 1), 31);
    EXPECT_THROW(state_offset(rule, set, 2, 0), std::invalid_argument);
  });
}

TEST_P(Rules, FtrlStartsFromItsResetStateAndZeroesSmallWeights) {
  const auto table = DeviceMatrix::guarded(backend.where, Dense{2, 2, {1, 1, 1, 1}});
  const Ftrl rule{/*l1=*/2, /*l2=*/0.25, /*beta=*/0.5, /*initial_accumulator_value=*/9};
  const DeviceMatrix state(backend.where, 1, state_floats(rule, table.view()));
  const DeviceMatrix lr(backend.where, rows_of({1}, 1, {DType::float64}));
  const DeviceIntegers steps(backend.where, Integers{0}, true);
  const DeviceMatrix gradient(backend.where, Dense{2, 2, {0, 0, 4, -4}});
  const Optimizer<Ftrl> optimizer{rule, state.as<float>().data, lr.as<double>().data,
                                  static_cast<std::int64_t*>(steps.view().data)};
  const StoredGrad dense{gradient.view()};
  backend.run(apply_scratch_bytes({dense}), [&](const auto& device) {
    reset_state(device, rule, table.view(), optimizer.state);
    apply<float>(device, optimizer, table.view(), dense);
  });
  // In row 1 the root grows from 3 to 5, so z is g - 2 and the divisor 5 + 0.5 + 2 * 0.25.
  const auto expect_near = [](const Numbers& found, const Numbers& expected) {
    ASSERT_EQ(found.size(), expected.size());
    for (std::size_t i = 0; i < found.size(); ++i) EXPECT_NEAR(found[i], expected[i], 2e-6) << i;
  };
  expect_near(state.read().values, {9, 9, 25, 25, 0, 0, 2, -6});
  expect_near(table.read().values, {1, 1, 0, 4.0 / 6});
}

TEST(RuleNames, AnUnknownOneIsRefused) {
  EXPECT_EQ(state_arrays(detail::BuiltInRule::named("Ftrl", {})).size(), 2U);
  EXPECT_THROW(detail::BuiltInRule::named("Adamax", {}), std::invalid_argument);
  EXPECT_THROW(detail::BuiltInRule::named("SGD", {0, 0, 0}), std::invalid_argument);
}

}  // namespace
}  // namespace cuembed::test

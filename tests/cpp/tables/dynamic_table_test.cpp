// Dynamic tables through the C++ API, where the caller reserves and sizes the scratch.
#include <numeric>

#include "support/backend.hpp"

namespace cuembed::test {
namespace {

CUEMBED_TEST_SUITE(DynamicTables, Where::cpu, Where::gpu);

constexpr std::int64_t width = 4;

Integers counting(std::int64_t first, std::int64_t count) {
  Integers ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

Batch one_each(const Integers& ids) {
  Batch batch{Bags::Layout::fixed, ids, {}, static_cast<std::int64_t>(ids.size())};
  batch.int64_indices = true;
  return batch;
}

/// A table whose new rows hold 8, with an optimizer that takes 1, then 2, and so on from a row.
class Trained {
 public:
  explicit Trained(const Backend& backend, std::optional<std::int64_t> max_rows = {})
      : backend_(backend),
        lr_(backend.where, rows_of({1}, 1, {DType::float64})),
        steps_(backend.where, Integers{0}, true) {
    DynamicOptions options{init::constant(8)};
    options.max_rows = max_rows;
    optimizer.rule.momentum = 1;
    backend.run(0, [&](const auto& device) {
      table = std::make_unique<DynamicTable<float>>(device, width, options);
      carry_state(device, *table, optimizer);
    });
  }

  OwnedTransposed look_up(const Integers& ids) const {
    const DeviceBags bags(backend_.where, one_each(ids));
    const DeviceMatrix out(backend_.where, bags.view.batch(), width);
    OwnedTransposed owned{
        Memory::workspace(backend_.where, transposed_bytes(bags.view, Mode::sum))};
    backend_.run(forward_and_transpose_scratch_bytes(*table, bags.view, Mode::sum),
                 [&](const auto& device) {
                   owned.t = forward_and_transpose(device, *table, bags.view, Mode::sum, out.view(),
                                                   owned.storage.buffer());
                 });
    owned.storage.check_guards();
    owned.output = out.read();
    return owned;
  }

  void update(const OwnedTransposed& owned) const {
    const DeviceMatrix ones(backend_.where, rows_of(Numbers(owned.output.rows, 1)));
    backend_.run(step_scratch_bytes(*table, ones.view(), owned.t.nnz()), [&](const auto& device) {
      step(device, optimizer, *table, ones.as<float>(), owned.t);
    });
  }

  /// Calls `edit(device, ids)` with the scratch for that many.
  template <class Edit>
  void with_ids(const Integers& ids, const Edit& edit) const {
    const DeviceIntegers given(backend_.where, ids, true);
    backend_.run(table->scratch_bytes(static_cast<std::int64_t>(ids.size())),
                 [&](const auto& device) { edit(device, given.input()); });
  }

  Numbers rows(const Integers& ids) const {
    const DeviceMatrix out(backend_.where, static_cast<std::int64_t>(ids.size()), width);
    with_ids(ids, [&](const auto& device, InIntegers given) {
      table->rows(device, given, out.as<float>());
    });
    return out.read().values;
  }

  Integers ids() const {
    Integers all;
    backend_.run(0, [&](const auto& device) { all = table->ids(device); });
    return all;
  }

 private:
  const Backend& backend_;
  DeviceMatrix lr_;
  DeviceIntegers steps_;

 public:
  Optimizer<Sgd> optimizer{
      {}, nullptr, lr_.as<double>().data, static_cast<std::int64_t*>(steps_.view().data)};
  std::unique_ptr<DynamicTable<float>> table;
};

TEST_P(DynamicTables, TrainRawIdsAndStartARemovedOneAfresh) {
  const Trained own(backend);
  own.update(own.look_up({INT64_MIN, -1, 0, -1}));
  own.with_ids({0, 77, 0},
               [&](const auto& device, InIntegers ids) { own.table->remove(device, ids, 3); });
  const OwnedTransposed second = own.look_up({0, INT64_MAX, -1});
  EXPECT_EQ(second.output.values, rows_of({8, 8, 6}).values);
  own.update(second);
  EXPECT_EQ(own.ids(), (Integers{INT64_MIN, -1, 0, INT64_MAX}));
  EXPECT_EQ(own.rows(own.ids()), rows_of({7, 3, 7, 7}).values);
  EXPECT_TRUE(backend.throws<UnknownId>("id 77 at position 1", [&] { own.rows({0, 77}); }));
}

TEST_P(DynamicTables, ABatchThatDoesNotFitChangesNothingUntilTheCallerReserves) {
  const Trained own(backend);
  const OwnedTransposed early = own.look_up({5});
  const Integers many = counting(0, 3000);
  EXPECT_TRUE(backend.throws<TableFull>("needs 3000 rows", [&] { own.update(own.look_up(many)); }));
  EXPECT_EQ(own.ids(), Integers{5});
  EXPECT_EQ(own.rows({5}), rows_of({8}).values);
  backend.run(0, [&](const auto& device) { own.table->reserve(device, 3000); });
  own.update(own.look_up(many));
  own.update(early);
  EXPECT_EQ(own.ids(), many);
  EXPECT_EQ(own.rows({5, 2999}), rows_of({5, 7}).values);
}

TEST_P(DynamicTables, EvictTheOldestRowsThatAreNotPinned) {
  const Trained own(backend, 3000);
  const OwnedTransposed oldest = own.look_up(counting(0, 1000));
  own.update(oldest);
  own.update(own.look_up(counting(1000, 2000)));
  own.look_up(counting(0, 500));
  own.look_up(counting(3000, 500));
  Integers expected = counting(0, 3500);
  expected.erase(expected.begin() + 500, expected.begin() + 1000);
  EXPECT_EQ(own.ids(), expected);
  EXPECT_TRUE(
      backend.throws<std::invalid_argument>("has since been evicted", [&] { own.update(oldest); }));
  EXPECT_EQ(own.rows({0, 3000}), rows_of({7, 8}).values);
}

TEST_P(DynamicTables, AssignKeepsTheLastRowOfAnId) {
  const Trained own(backend);
  const DeviceMatrix values(backend.where, rows_of({1, 2, 3}, width, {DType::float32, 3, 1}));
  own.with_ids({9, -9, 9}, [&](const auto& device, InIntegers ids) {
    own.table->assign(device, ids, values.view());
  });
  EXPECT_EQ(own.rows({-9, 9}), rows_of({2, 3}).values);
}

TEST_P(DynamicTables, StandInASetThatMustBeMadeAgainAfterGrowth) {
  const Trained own(backend);
  const DeviceMatrix plain(backend.where, counting_table());
  const Memory storage = Memory::workspace(backend.where, table_set_bytes(2, 2));
  std::unique_ptr<TableSet<float>> set;
  backend.run(0, [&](const auto& device) {
    const std::vector<AnyTable<float>> tables{*own.table, plain.as<float>()};
    set = std::make_unique<TableSet<float>>(
        device, tables, std::vector<Feature>{{1, Mode::sum}, {0, Mode::mean}}, storage.buffer());
  });
  const DeviceBags bags(backend.where, {Bags::Layout::coo, {-4, 2, 600, 0}, {1, 0, 1, 0}, 2});
  const DeviceMatrix out(backend.where, 1, 2 * width);
  const Memory sorted = Memory::workspace(backend.where, transposed_bytes(*set, bags.view));
  const auto look_up = [&] {
    backend.run(forward_and_transpose_scratch_bytes(*set, bags.view), [&](const auto& device) {
      forward_and_transpose(device, *set, bags.view, out.view(), sorted.buffer());
    });
  };
  look_up();
  sorted.check_guards();
  EXPECT_EQ(out.read().values, rows_of({4, 8}).values);
  EXPECT_EQ(own.ids(), (Integers{-4, 600}));
  backend.run(0, [&](const auto& device) { own.table->reserve(device, 1000); });
  EXPECT_TRUE(backend.throws<std::invalid_argument>("make the set again", look_up));
}

TEST_P(DynamicTables, AnUpdateNeedsItsStateCarried) {
  const Trained own(backend);
  backend.run(0, [&](const auto& device) { drop_state(device, *own.table, own.optimizer); });
  EXPECT_TRUE(backend.throws<std::invalid_argument>("call carry_state first",
                                                    [&] { own.update(own.look_up({1})); }));
}

}  // namespace
}  // namespace cuembed::test

// Bad arguments, which the host refuses before anything runs.
#include <cmath>
#include <stdexcept>

#include "cuembed/detail/base/checks.hpp"
#include "support/backend.hpp"

namespace cuembed::test {
namespace {

CUEMBED_TEST_SUITE(Arguments, Where::cpu, Where::gpu);

/// The valid arguments of a small step, for a test to spoil one of.
struct Step {
  const Backend& backend;
  DeviceMatrix table_memory{backend.where, counting_table()};
  DeviceMatrix out_memory{backend.where, 2, 4};
  DeviceMatrix grad_memory{backend.where, 6, 4};
  DeviceBags bags_memory{backend.where, csr_bags({1, 1, 4}, {0, 2, 3})};
  Matrix<float> table = table_memory.as<float>();
  Matrix<float> out = out_memory.as<float>();
  Matrix<float> grad = grad_memory.as<float>();
  Bags bags = bags_memory.view;
  Mode mode = Mode::sum;

  /// Whether `call(device)` is refused with `text`, and has written nothing.
  template <class F>
  testing::AssertionResult refuses(const std::string& text, const F& call) const {
    testing::AssertionResult result =
        backend.throws<std::invalid_argument>(text, [&] { backend.run(1 << 20, call); });
    EXPECT_EQ(table_memory.read(), counting_table());
    EXPECT_EQ(out_memory.read(), rows_of(Numbers(2, NAN)));
    EXPECT_EQ(grad_memory.read(), rows_of(Numbers(6, NAN)));
    return result;
  }

  template <class Spoil>
  testing::AssertionResult forward_refuses(const std::string& text, const Spoil& spoil) const {
    Step spoilt = *this;
    spoil(spoilt);
    return spoilt.forward_refuses(text);
  }

  testing::AssertionResult forward_refuses(const std::string& text) const {
    return refuses(text, [&](const auto& device) { forward(device, table, bags, mode, out); });
  }

  testing::AssertionResult backward_refuses(const std::string& text, Matrix<float> grad_output,
                                            const Transposed& t, Matrix<float> result) const {
    return refuses(text, [&](const auto& device) { backward(device, grad_output, t, result); });
  }

  testing::AssertionResult transpose_refuses(const std::string& text, std::int64_t num_rows,
                                             Buffer storage) const {
    return refuses(text,
                   [&](const auto& device) { transpose(device, bags, num_rows, mode, storage); });
  }
};

TEST_P(Arguments, ForwardChecksItsMatrices) {
  const Step step{backend};
  EXPECT_TRUE(
      step.forward_refuses("out is 1 x 4, expected 2 x 4", [](Step& s) { s.out.rows = 1; }));
  EXPECT_TRUE(step.forward_refuses("out is 2 x 3", [](Step& s) { s.out.width = 3; }));
  EXPECT_TRUE(step.forward_refuses("out is null", [](Step& s) { s.out.data = nullptr; }));
  EXPECT_TRUE(step.forward_refuses("rows of out overlap", [](Step& s) { s.out.stride = 3; }));
  EXPECT_TRUE(step.forward_refuses("table is null", [](Step& s) { s.table.data = nullptr; }));
  EXPECT_TRUE(step.forward_refuses("table has width 0", [](Step& s) { s.table.width = 0; }));
  EXPECT_TRUE(step.forward_refuses("table has -1 rows", [](Step& s) { s.table.rows = -1; }));
  EXPECT_TRUE(
      step.forward_refuses("out overlaps table", [](Step& s) { s.out.data = s.table.row(4); }));
}

TEST_P(Arguments, ForwardChecksItsBags) {
  const Step step{backend};
  const InIntegers some = step.bags.indices();
  const std::pair<Bags, const char*> cases[] = {
      {CsrBags{nullptr, 3, some, 2}, "indices is null"},
      {CsrBags{some, 3, nullptr, 2}, "offsets is null"},
      {CooBags{some, 3, nullptr, 2}, "bag_ids is null"},
      {CsrBags{some, -1, some, 2}, "must not be negative"},
      {FixedBags{some, -2, -2}, "must not be negative"},
      {FixedBags{some, 2, 1 << 30}, "fewer than 2^31 indices"},
      {FixedBags{some, 4, INT64_MAX / 2 + 1}, "fewer than 2^31 indices"}};
  for (const auto& bad : cases) {
    EXPECT_TRUE(step.forward_refuses(bad.second, [&](Step& s) { s.bags = bad.first; }));
  }
}

TEST_P(Arguments, OptionsThatDoNotGoTogetherAreRefused) {
  const Step step{backend};
  EXPECT_TRUE(step.forward_refuses("concat pools nothing", [](Step& s) { s.mode = Mode::concat; }));
  EXPECT_TRUE(step.forward_refuses("max takes no weights", [](Step& s) {
    s.mode = Mode::max;
    s.bags.weights = s.table.data;
  }));
  EXPECT_TRUE(step.forward_refuses("partial applies only", [](Step& s) {
    s.bags = FixedBags{s.bags.indices(), 2, 1};
    s.bags.partial = true;
  }));
  EXPECT_TRUE(step.refuses("weights_grad: mode max", [&](const auto& device) {
    weights_grad(device, step.out, step.table, step.bags, Mode::max, step.grad.data);
  }));
}

TEST_P(Arguments, OtherColumnsOfTheTablesArrayMayBeTheOutput) {
  const DeviceMatrix array(backend.where, rows_of({1, 2}, 2));
  const DeviceBags bags(backend.where, fixed_bags({1, 0}, 2));
  const Matrix<float> table{array.as<float>().data, 2, 1, 2};
  const Matrix<float> out{table.data + 1, 2, 1, 2};
  backend.run(forward_scratch_bytes(table, bags.view, Mode::sum),
              [&](const auto& device) { forward(device, table, bags.view, Mode::sum, out); });
  EXPECT_EQ(array.read().values, (Numbers{1, 2, 2, 1}));
}

TEST_P(Arguments, TransposeChecksItsRowsStorageAndMode) {
  Step step{backend};
  const Memory memory(backend.where, transposed_bytes(step.bags, Mode::sum));
  const Buffer storage = memory.buffer();
  EXPECT_TRUE(step.transpose_refuses("num_rows must not be negative", -1, storage));
  EXPECT_TRUE(step.transpose_refuses("fewer than 2^32 - 1 rows", 4294967295, storage));
  EXPECT_TRUE(step.transpose_refuses("storage has", 6, {storage.data, storage.bytes - 1}));
  EXPECT_TRUE(step.transpose_refuses("storage has", 6, {nullptr, storage.bytes}));
  step.mode = Mode::max;
  EXPECT_TRUE(step.transpose_refuses("only forward can make it", 6, storage));
}

TEST_P(Arguments, BackwardChecksItsMatricesAgainstTheTranspose) {
  const Step s{backend};
  const OwnedTransposed owned = backend.transpose(csr_bags({1, 1, 4}, {0, 2, 3}), 6, Mode::sum);
  const Transposed& t = owned.t;
  EXPECT_TRUE(s.backward_refuses("grad_output is 6 x 4, expected 2 x 4", s.table, t, s.grad));
  EXPECT_TRUE(s.backward_refuses("out is 5 x 4, expected 6 x 4", s.out, t, {s.grad.data, 5, 4}));
  EXPECT_TRUE(s.backward_refuses("out overlaps grad_output", {s.grad.data, 2, 4}, t, s.grad));
  EXPECT_TRUE(s.backward_refuses("t is empty", s.out, Transposed{}, s.grad));
  EXPECT_TRUE(s.refuses("rows is null", [&](const auto& device) {
    backward_compressed(device, s.out, t, {nullptr, s.grad});
  }));
}

TEST_P(Arguments, Int32CannotHoldTheRowsOfAHugeTable) {
  const OwnedTransposed owned = backend.transpose(one_bag({1}), 3000000000, Mode::sum);
  EXPECT_TRUE(backend.throws<std::invalid_argument>(
      "rows is int32", [&] { backend.backward_compressed(rows_of({1}), owned, 1, {}, false); }));
}

CUEMBED_TEST_SUITE(CpuArguments, Where::cpu);

TEST_P(CpuArguments, ThreadsMustNotBeNegative) {
  EXPECT_TRUE(backend.throws<std::invalid_argument>("threads must not be negative", [] {
    Backend(Where::cpu, -1).forward(counting_table(), one_bag({1}), Mode::sum);
  }));
}

TEST_P(CpuArguments, ABadIndexIsThrownBeforeAnythingIsWritten) {
  Step step{backend};
  step.bags_memory.indices.write({1, 1, 6});
  EXPECT_THROW(forward(Cpu{}, step.table, step.bags, Mode::sum, step.out), std::out_of_range);
  EXPECT_EQ(step.out_memory.read(), rows_of({NAN, NAN}));
}

TEST(Overlaps, CutsTakeTheMemoryThatTheirLayoutReads) {
  std::int32_t memory[8] = {};
  const auto is_refused = [&](Bags::Layout layout, int written) {
    detail::Lookups lookups;
    lookups.layout = layout;
    lookups.offsets_or_ids = &memory[0];
    lookups.batch = 2;
    lookups.nnz = 6;
    try {
      check_apart(detail::Operation::forward, detail::region("out", &memory[written], 4), lookups);
    } catch (const std::invalid_argument&) {
      return true;
    }
    return false;
  };
  EXPECT_FALSE(is_refused(Bags::Layout::fixed, 0));
  EXPECT_FALSE(is_refused(Bags::Layout::fixed, 5));
  EXPECT_TRUE(is_refused(Bags::Layout::csr, 2));
  EXPECT_FALSE(is_refused(Bags::Layout::csr, 3));
  EXPECT_TRUE(is_refused(Bags::Layout::coo, 5));
  EXPECT_FALSE(is_refused(Bags::Layout::coo, 6));
}

CUEMBED_TEST_SUITE(GpuArguments, Where::gpu);

TEST_P(GpuArguments, ATransposeFromTheCpuIsRefused) {
  const Step step{backend};
  const OwnedTransposed owned = Backend(Where::cpu).transpose(fixed_bags({1, 4}, 2), 6, Mode::sum);
  EXPECT_TRUE(step.backward_refuses("t was made on the CPU", step.out, owned.t, step.grad));
}

TEST_P(GpuArguments, AnErrorRecordIsRequired) {
  const Step step{backend};
  EXPECT_TRUE(step.refuses("Cuda::errors is empty", [&](auto device) {
    if constexpr (std::is_same_v<decltype(device), Cuda>) device.errors = {};
    forward(device, step.table, step.bags, step.mode, step.out);
  }));
}

}  // namespace
}  // namespace cuembed::test

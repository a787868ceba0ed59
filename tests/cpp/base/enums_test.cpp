// An enum that was cast from a wrong integer is refused, and never taken for a valid value.
#include <gtest/gtest.h>

#include <array>
#include <stdexcept>
#include <string>

#include "cuembed/cuembed.hpp"

namespace cuembed::test {
namespace {

/// The parameter is the wrong integer. The checks are the host's, so the CPU stands for both
/// devices.
class UnknownEnum : public testing::TestWithParam<int> {
 protected:
  template <class F>
  void expect_refused(const std::string& subject, const F& call) {
    const std::string wanted = subject + " is " + std::to_string(GetParam()) + ", expected ";
    try {
      call();
      ADD_FAILURE() << "nothing was thrown for: " << wanted;
    } catch (const std::invalid_argument& error) {
      EXPECT_NE(std::string(error.what()).find(wanted), std::string::npos) << error.what();
    }
    EXPECT_EQ(written, decltype(written){});
  }

  Mode bad_mode = static_cast<Mode>(GetParam());
  DType bad_type = static_cast<DType>(GetParam());
  std::array<double, 4> numbers{1, 2, 3, 4};
  std::array<double, 4> written{};
  std::array<int, 2> indices{0, 1};
  std::array<char, 4096> bytes{};
  Buffer storage{bytes.data(), bytes.size()};
  Matrix<double> table{numbers.data(), 2, 2};
  Matrix<double> out{written.data(), 2, 2};
  InMatrix bad_input{numbers.data(), bad_type, 2, 2, 2};
  OutMatrix bad_out{written.data(), bad_type, 2, 2, 2};
  FixedBags bags{indices.data(), 2, 1};
};

INSTANTIATE_TEST_SUITE_P(Values, UnknownEnum, testing::Values(4, 255));

TEST_P(UnknownEnum, Mode) {
  expect_refused("forward: mode", [&] { forward(Cpu{}, table, bags, bad_mode, out); });
  expect_refused("mode", [&] { forward_scratch_bytes(table, bags, bad_mode); });
  expect_refused("mode", [&] { transposed_bytes(bags, bad_mode); });
  expect_refused("mode", [&] { transpose(Cpu{}, bags, 2, bad_mode, storage); });
  expect_refused("mode", [&] { weights_grad(Cpu{}, table, table, bags, bad_mode, out.data); });
}

TEST_P(UnknownEnum, ModeOfAFeature) {
  expect_refused("mode", [&] { TableSet(Cpu{}, std::vector{table}, {{0, bad_mode}}, storage); });
}

TEST_P(UnknownEnum, Sums) {
  expect_refused("forward: sums", [&] {
    forward(Cpu{}, table, bags, Mode::sum, out, static_cast<Sums>(GetParam()));
  });
}

TEST_P(UnknownEnum, Quantization) {
  const auto bad_format = static_cast<Quantization>(GetParam());
  auto* const codes = reinterpret_cast<std::uint8_t*>(bytes.data());
  const QuantizedMatrix packed{codes, bad_format, 2, 2};
  expect_refused("format of table", [&] { forward(Cpu{}, packed, bags, Mode::sum, out); });
  expect_refused("format of table", [&] { dequantize(Cpu{}, packed, out); });
  expect_refused("format of packed", [&] { quantize(Cpu{}, table, bad_format, {codes, 2, 10}); });
}

TEST_P(UnknownEnum, Layout) {
  struct OwnBags : Bags {
    OwnBags(Layout layout, const int* data) : Bags(layout, data, 2, data, 2) {}
  };
  const OwnBags own(static_cast<Bags::Layout>(GetParam()), indices.data());
  expect_refused("layout of the bags", [&] { forward(Cpu{}, table, own, Mode::sum, out); });
}

TEST_P(UnknownEnum, DTypeOfAMatrix) {
  expect_refused("DType of out", [&] { forward(Cpu{}, table, bags, Mode::sum, bad_out); });
  const Transposed t = transpose(Cpu{}, bags, 2, Mode::sum, storage);
  expect_refused("DType of out", [&] { backward(Cpu{}, table, t, bad_out); });
  expect_refused("DType of grad_output",
                 [&] { weights_grad(Cpu{}, bad_input, table, bags, Mode::sum, out.data); });
  expect_refused("DType of the matrix", [&] { backward_scratch_bytes(bad_input, 2); });
  const double lr = 1;
  std::int64_t steps = 0;
  const Optimizer<Sgd> sgd{{}, nullptr, &lr, &steps};
  expect_refused("DType of table", [&] { step(Cpu{}, sgd, bad_out, table, t); });
  expect_refused("DType of matrix", [&] { gemv_scratch_bytes(bad_input); });
  expect_refused("DType of input of member 0",
                 [&] { group_index_select(Cpu{}, {{bad_input, indices.data(), bad_out}}); });
  const int offsets[] = {0, 2};
  expect_refused("DType of dense",
                 [&] { jagged_to_dense(Cpu{}, bad_input, offsets, {bad_out, 1, 4}); });
}

TEST_P(UnknownEnum, DTypeOfAVector) {
  const InFloats bad_numbers{numbers.data(), bad_type};
  expect_refused("DType of vector", [&] { gemv(Cpu{}, table, bad_numbers, out.data); });
  expect_refused("DType of out", [&] { gemv(Cpu{}, table, table.data, {out.data, bad_type}); });
  expect_refused("DType of out",
                 [&] { weights_grad(Cpu{}, table, table, bags, Mode::sum, {out.data, bad_type}); });
  const Transposed t = transpose(Cpu{}, bags, 2, Mode::sum, storage);
  expect_refused("DType of weights",
                 [&] { to_coo(Cpu{}, t, indices.data(), indices.data(), {out.data, bad_type}); });
  bags.weights = bad_numbers;
  expect_refused("DType of weights", [&] { forward(Cpu{}, table, bags, Mode::sum, out); });
}

}  // namespace
}  // namespace cuembed::test

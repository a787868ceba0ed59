#include "support/backend.hpp"

namespace cuembed::test {
namespace {

CUEMBED_TEST_SUITE(Addresses, Where::cpu, Where::gpu);

// Only the last row of the 4.4 GB is touched, so on the CPU the rest takes no memory.
TEST_P(Addresses, ReachPast32BitsFromAnInt32Index) {
  constexpr std::int64_t rows = 17000000;
  constexpr std::int64_t width = 128;
  constexpr std::size_t row_bytes = width * sizeof(float16);
  Memory memory(backend.where, rows * row_bytes);
  std::vector<float16> last_row(width, cast<float16>(3.0F));
  memory.write(last_row.data(), row_bytes, (rows - 1) * row_bytes);
  const Matrix<float16> table{static_cast<float16*>(memory.buffer().data), rows, width};
  const DeviceMatrix ones(backend.where, rows_of({1}, width));

  for (const Batch& batch : {one_bag({rows - 1}), csr_bags({rows - 1}, {0, 1})}) {
    const DeviceBags bags(backend.where, batch);
    const DeviceMatrix out(backend.where, 1, width, {DType::float16});
    backend.run(forward_scratch_bytes(table, bags.view, Mode::sum), [&](const auto& device) {
      forward(device, table, bags.view, Mode::sum, out.view());
    });
    EXPECT_EQ(out.read(), rows_of({3}, width));

    const DeviceMatrix dot(backend.where, 1, 1);
    backend.run(weights_grad_scratch_bytes(bags.view, Mode::sum), [&](const auto& device) {
      weights_grad(device, ones.view(), table, bags.view, Mode::sum, dot.floats());
    });
    EXPECT_EQ(dot.read(), rows_of({3 * width}, 1));
  }

  const OwnedTransposed owned = backend.transpose(one_bag({rows - 1}), rows, Mode::sum);
  backend.run(backward_scratch_bytes(ones.view(), 1), [&](const auto& device) {
    backward_accumulate(device, ones.as<float>(), owned.t, table);
  });
  memory.read(last_row.data(), row_bytes, (rows - 1) * row_bytes);
  for (const float16 x : last_row) ASSERT_EQ(cast<float>(x), 4);
}

}  // namespace
}  // namespace cuembed::test

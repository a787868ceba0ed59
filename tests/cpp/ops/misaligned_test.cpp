// On the CPU a table may start at any byte, as one in a mapped file does. The sanitizers' run shows
// that nothing reads it as aligned.
#include <gtest/gtest.h>

#include <cstring>
#include <vector>

#include "cuembed/cuembed.hpp"

namespace cuembed::test {
namespace {

/// All that the operations make of a table that starts `shift` bytes into its memory.
std::vector<float> results_at(int shift) {
  constexpr int rows = 5;
  constexpr int width = 15;
  std::vector<float> numbers(std::size_t{rows} * width);
  for (std::size_t i = 0; i < numbers.size(); ++i) numbers[i] = static_cast<float>(i % 11);
  const std::size_t bytes = numbers.size() * sizeof(float);
  std::vector<char> memory(bytes + shift);
  const Matrix<float> table{
      static_cast<float*>(std::memcpy(memory.data() + shift, numbers.data(), bytes)), rows, width};

  const Cpu cpu;
  const int indices[] = {4, 1};
  const FixedBags bags(indices, 1, 2);
  std::vector<float> results(std::size_t{7} * width);
  const auto result = [&](std::int64_t row, std::int64_t count = 1) {
    return Matrix<float>{results.data() + row * width, count, width};
  };
  forward(cpu, table, bags, Mode::max, result(0));
  group_index_select(cpu, {{table, indices, result(1, 2)}});
  group_index_add(cpu, std::vector<IndexAdd<float>>{{table, indices, result(1, 2)}});
  gemv(cpu, table, result(0).data, result(3).data);
  weights_grad(cpu, result(0), table, bags, Mode::sum, result(4).data);
  const std::int64_t row_bytes = packed_row_bytes(Quantization::int8, width);
  std::vector<std::uint8_t> packed(rows * row_bytes);
  forward(cpu, quantize(cpu, table, Quantization::int8, {packed.data(), rows, row_bytes}), bags,
          Mode::sum, result(5));

  std::vector<char> slots(cached_table_bytes(table, 1));
  const CachedTable<float> cached(cpu, table, 1, {slots.data(), slots.size()});
  std::vector<char> storage(transposed_bytes(bags, Mode::sum, width));
  const Transposed t = forward_and_transpose(cpu, cached, bags, Mode::sum, result(6),
                                             {storage.data(), storage.size()});
  const double lr = 1;
  std::int64_t count = 0;
  step(cpu, Optimizer<Sgd>{{}, nullptr, &lr, &count}, cached, result(6), t);
  flush(cpu, cached);
  std::memcpy(numbers.data(), memory.data() + shift, bytes);
  results.insert(results.end(), numbers.begin(), numbers.end());
  return results;
}

TEST(MisalignedTable, GivesTheResultsOfAnAlignedOne) {
  for (const int shift : {1, 2}) EXPECT_EQ(results_at(shift), results_at(0));
}

}  // namespace
}  // namespace cuembed::test

// Forward, transpose and a compressed backward, on the CPU.
#include <cstdint>
#include <cstdio>
#include <vector>

#include "cuembed/cuembed.hpp"

int main() {
  constexpr std::int64_t width = 8;
  std::vector<float> rows(1000 * width, 1);
  std::vector<float> sums(2 * width);
  const std::int64_t indices[] = {700, 5, 42, 5, 5, 700};
  const cuembed::Matrix<float> table{rows.data(), 1000, width};
  const cuembed::Matrix<float> out{sums.data(), 2, width};
  const cuembed::FixedBags bags{indices, 2, 3};
  const cuembed::Cpu cpu;
  const cuembed::Mode mode = cuembed::Mode::sum;

  std::vector<char> storage(cuembed::transposed_bytes(bags, mode));
  const cuembed::Transposed t =
      cuembed::forward_and_transpose(cpu, table, bags, mode, out, {storage.data(), storage.size()});

  // The loss is half the square of the output, so the output is its own gradient.
  const cuembed::Matrix<float> grad_output = out;

  const std::int64_t count = t.summary()->distinct_rows;
  std::vector<std::int64_t> grad_rows(count);
  std::vector<float> grad_values(count * width);
  const cuembed::Matrix<float> values{grad_values.data(), count, width};
  cuembed::backward_compressed(cpu, grad_output, t, {grad_rows.data(), values});

  for (std::int64_t i = 0; i < count; ++i) {
    std::printf("row %d gets %g\n", static_cast<int>(grad_rows[i]), values.row(i)[0]);
  }
}

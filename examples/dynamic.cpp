// A table of raw ids, trained by Adagrad on the CPU.
#include <cstdint>
#include <cstdio>
#include <vector>

#include "cuembed/cuembed.hpp"

int main() {
  constexpr std::int64_t width = 4;
  const cuembed::Cpu device;
  const std::int64_t ids[] = {-7, 1LL << 60, -7, 3};
  const cuembed::FixedBags bags{ids, 2, 2};
  const cuembed::Mode mode = cuembed::Mode::sum;
  float pooled[2][width];
  const cuembed::Matrix<float> out{pooled[0], 2, width};
  // The loss is half the square of the output, so the output is its own gradient.
  const cuembed::Matrix<float> grad_output = out;
  std::vector<char> storage(cuembed::transposed_bytes(bags, mode));

  const double lr = 0.25;
  std::int64_t steps = 0;
  const cuembed::Optimizer<cuembed::Adagrad> optimizer{{}, nullptr, &lr, &steps};

  const cuembed::DynamicTable<float> table(device, width, {cuembed::init::constant(1)});
  table.reserve(device, 1000);
  cuembed::carry_state(device, table, optimizer);

  const cuembed::Transposed t = cuembed::forward_and_transpose(device, table, bags, mode, out,
                                                               {storage.data(), storage.size()});
  cuembed::step(device, optimizer, table, grad_output, t);

  float row[width];
  table.rows(device, ids, {row, 1, width});
  std::printf("id -7 is %g among %d ids\n", row[0], static_cast<int>(table.stats(device).rows));
}

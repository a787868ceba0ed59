// train.cpp
#include <cstdint>
#include <cstdio>
#include <vector>

#include "cuembed/cuembed.hpp"

int main() {
  constexpr int num_rows = 1000, width = 16, batch = 2, nnz = 3;
  std::vector<float> rows(num_rows * width, 1), sums(batch * width);
  const int indices[nnz] = {7, 42, 500};
  const int offsets[batch + 1] = {0, 2, 3};  // The bags are {7, 42} and {500}.

  const cuembed::Matrix<float> table{rows.data(), num_rows, width};
  const cuembed::Matrix<float> out{sums.data(), batch, width};
  const cuembed::CsrBags bags{indices, nnz, offsets, batch};
  const cuembed::Mode mode = cuembed::Mode::sum;
  const cuembed::Cpu cpu;

  const double lr = 0.25;
  std::int64_t steps = 0;
  const cuembed::Optimizer<cuembed::Sgd> sgd{{}, /*state=*/nullptr, &lr, &steps};
  std::vector<char> storage(cuembed::transposed_bytes(bags, mode));

  for (int i = 0; i < 3; ++i) {
    const cuembed::Transposed t = cuembed::forward_and_transpose(cpu, table, bags, mode, out,
                                                                 {storage.data(), storage.size()});
    std::printf("step %d: the first bag sums to %g\n", i, sums[0]);
    // The loss is half the square of the output, so the output is its own gradient.
    cuembed::step(cpu, sgd, table, /*grad_output=*/out, t);
  }
}

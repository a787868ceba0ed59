// Pads two sequences to one length, on the CPU.
#include "cuembed/jagged.hpp"

#include <cstdio>

int main() {
  const float rows[3][2] = {{0, 1}, {2, 3}, {4, 5}};
  const cuembed::Matrix<const float> values{rows[0], 3, 2};
  const cuembed::Cpu device;

  const int offsets[] = {0, 1, 3};
  float padded[2][2][2];
  const cuembed::Dense<float> dense{padded[0][0], 2, 2, 2};
  cuembed::jagged_to_dense(device, values, offsets, dense, -1);

  std::printf("pad %g, last %g\n", padded[0][1][0], padded[1][1][1]);
}

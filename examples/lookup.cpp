// The mean of each bag's rows, on the CPU.
#include <cstdio>

#include "cuembed/forward.hpp"

int main() {
  const float rows[4][2] = {{0, 1}, {2, 3}, {4, 5}, {6, 7}};
  const int indices[] = {0, 1, 3};
  const int offsets[] = {0, 2, 3};  // two bags: {0, 1} and {3}
  float means[2][2];

  const cuembed::Matrix<const float> table{rows[0], 4, 2};
  const cuembed::CsrBags bags{indices, 3, offsets, 2};
  const cuembed::Matrix<float> out{means[0], 2, 2};
  cuembed::forward(cuembed::Cpu{}, table, bags, cuembed::Mode::mean, out);

  for (const auto& mean : means) std::printf("[%g %g]", mean[0], mean[1]);  // [1 2][6 7]
  std::printf("\n");
}

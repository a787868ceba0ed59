// Scores a query against each row of a table, on the CPU.
#include "cuembed/gemv.hpp"

#include <cstdio>

int main() {
  const float rows[4][2] = {{0, 1}, {2, 3}, {4, 5}, {6, 7}};
  const cuembed::Matrix<const float> table{rows[0], 4, 2};
  const cuembed::Cpu device;

  const float query[] = {1, 10};
  float scores[4];
  cuembed::gemv(device, table, query, scores);  // 10 32 54 76

  std::printf("score %g\n", scores[3]);
}

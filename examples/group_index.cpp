// Selects rows of a table, and adds them to another, on the CPU.
#include "cuembed/group_index.hpp"

#include <cstdio>

int main() {
  const float rows[4][2] = {{0, 1}, {2, 3}, {4, 5}, {6, 7}};
  const cuembed::Matrix<const float> table{rows[0], 4, 2};
  const cuembed::Cpu device;

  const int indices[] = {3, 0, 3};
  float picked[3][2];
  const cuembed::Matrix<float> values{picked[0], 3, 2};
  cuembed::group_index_select(device, {{table, indices, values}});

  float sums[4][2] = {};
  const std::vector<cuembed::IndexAdd<float>> group{
      {cuembed::Matrix<float>{sums[0], 4, 2}, indices, values}};
  cuembed::group_index_add(device, group);  // row 3 is 12 14

  std::printf("picked %g, sum %g\n", picked[0][1], sums[3][1]);
}

// Finds a query's two best rows, without one that it has seen, on the CPU.
#include "cuembed/top_k.hpp"

#include <cstdint>
#include <cstdio>

int main() {
  const float items[4][2] = {{0, 1}, {2, 3}, {4, 5}, {6, 7}};
  const cuembed::Matrix<const float> table{items[0], 4, 2};
  const cuembed::Cpu device;

  const float query[] = {1, 10};
  const cuembed::Matrix<const float> queries{query, 1, 2};
  const int seen[] = {3};
  cuembed::TopKOptions options;
  options.exclude = cuembed::FixedBags(seen, 1, 1);
  float scores[2];
  std::int64_t rows[2];
  cuembed::top_k(device, table, queries, 2, {scores, rows}, options);  // 54 32, and 2 1

  std::printf("rows %d %d\n", static_cast<int>(rows[0]), static_cast<int>(rows[1]));
}

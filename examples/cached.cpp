// A table behind a cache of 64 rows, trained by Adagrad on the CPU.
#include <cstdint>
#include <cstdio>
#include <vector>

#include "cuembed/cuembed.hpp"

int main() {
  constexpr std::int64_t rows = 1000;
  constexpr std::int64_t width = 4;
  std::vector<float> numbers(rows * width, 1);
  const cuembed::Matrix<float> table{numbers.data(), rows, width};
  const cuembed::Cpu device;

  const int indices[] = {7, 9, 7, 3};
  const cuembed::FixedBags bags{indices, 2, 2};
  const cuembed::Mode mode = cuembed::Mode::sum;
  float pooled[2][width];
  const cuembed::Matrix<float> out{pooled[0], 2, width};
  // The loss is half the square of the output, so the output is its own gradient.
  const cuembed::Matrix<float> grad_output = out;
  std::vector<char> storage(cuembed::transposed_bytes(bags, mode));

  const cuembed::Adagrad rule;
  const double lr = 0.25;
  std::int64_t steps = 0;
  const cuembed::Optimizer<cuembed::Adagrad> optimizer{rule, nullptr, &lr, &steps};

  std::vector<char> slots(cuembed::cached_table_bytes(table, 64));
  const cuembed::CachedTable<float> cached(device, table, 64, {slots.data(), slots.size()});

  std::vector<float> state(cuembed::state_floats(rule, table));
  std::vector<char> slot_state(cuembed::cached_state_bytes(rule, cached));
  cuembed::carry_state(device, cached, rule, state.data(), {slot_state.data(), slot_state.size()});

  const cuembed::Transposed t = cuembed::forward_and_transpose(device, cached, bags, mode, out,
                                                               {storage.data(), storage.size()});
  cuembed::step(device, optimizer, cached, grad_output, t);
  cuembed::flush(device, cached);

  cuembed::CacheStats stats{};
  cuembed::write_stats(device, cached, &stats);
  std::printf("row 7 is %g after %d misses\n", table.row(7)[0], static_cast<int>(stats.misses));
}

// Two tables and three features, trained by row-wise Adagrad on the CPU.
#include <cstdint>
#include <cstdio>
#include <vector>

#include "cuembed/cuembed.hpp"

int main() {
  std::vector<float> user_rows(100 * 4, 1);
  std::vector<float> item_rows(50 * 8, 1);
  const cuembed::Matrix<float> users{user_rows.data(), 100, 4};
  const cuembed::Matrix<float> items{item_rows.data(), 50, 8};
  const cuembed::Cpu cpu;

  using cuembed::Mode;
  const std::vector<cuembed::Feature> features{{0, Mode::sum}, {1, Mode::sum}, {1, Mode::mean}};
  std::vector<char> description(cuembed::table_set_bytes(2, features.size()));
  const cuembed::TableSet<float> tables(cpu, {users, items}, features,
                                        {description.data(), description.size()});

  // Two samples: their users, then their items, then the items that they saw before.
  const int indices[] = {7, 9, 3, 4, 3, 5, 6};
  const int offsets[] = {0, 1, 2, 3, 4, 4, 7};
  const cuembed::CsrBags bags{indices, 7, offsets, 3 * 2};
  std::vector<float> pooled(2 * tables.output_width());
  const cuembed::Matrix<float> out{pooled.data(), 2, tables.output_width()};
  std::vector<char> storage(cuembed::transposed_bytes(tables, bags));
  const cuembed::Transposed t =
      cuembed::forward_and_transpose(cpu, tables, bags, out, {storage.data(), storage.size()});

  // The loss is half the square of the output, so the output is its own gradient.
  const cuembed::Matrix<float> grad_output = out;

  const cuembed::RowwiseAdagrad rule;
  std::vector<float> state(cuembed::state_floats(rule, tables));
  const double lr = 0.25;
  std::int64_t steps = 0;
  const cuembed::Optimizer<cuembed::RowwiseAdagrad> optimizer{rule, state.data(), &lr, &steps};
  cuembed::step(cpu, optimizer, tables, grad_output, t);

  std::printf("user 7 is %g, user 8 is %g, item 5 is %g\n", users.row(7)[0], users.row(8)[0],
              items.row(5)[0]);
}

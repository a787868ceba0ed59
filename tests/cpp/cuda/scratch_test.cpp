// The sizes of scratch and storage. That they are enough is checked by every test that calls a
// `Backend`, which hands out exactly that much, poisoned and between guard bytes.
#include <algorithm>

#include "cuembed/table_set.hpp"
#include "support/backend.hpp"
#include "support/reference.hpp"

namespace cuembed::test {
namespace {

// The sizing functions read no data, so any address will do.
const std::int32_t unread[1] = {};

std::vector<Bags> each_layout(std::int64_t batch, std::int64_t hotness) {
  return {FixedBags{unread, batch, hotness}, CsrBags{unread, batch * hotness, unread, batch},
          CooBags{unread, batch * hotness, unread, batch}};
}

/// The scratch of each operation.
std::vector<std::size_t> scratch_sizes(std::int64_t rows, const Bags& bags, Mode mode) {
  const Matrix<const float16> table{nullptr, rows, 256};
  const Matrix<const float16> grad_output{nullptr, bags.batch(), 256};
  return {forward_scratch_bytes(table, bags, mode),
          forward_and_transpose_scratch_bytes(table, bags, mode),
          transpose_scratch_bytes(bags, mode), backward_scratch_bytes(grad_output, bags.nnz()),
          weights_grad_scratch_bytes(bags, mode)};
}

TEST(ScratchSizes, DoNotGrowWithTheTablesRows) {
  for (const Bags& bags : each_layout(4096, 16)) {
    for (const Mode mode : {Mode::sum, Mode::mean, Mode::max}) {
      EXPECT_EQ(scratch_sizes(16, bags, mode), scratch_sizes(4000000000, bags, mode));
    }
  }
}

TEST(ScratchSizes, AreAtMost32BytesAnIndexAndABoundedRest) {
  constexpr std::size_t carries_and_rest = 24 << 20;
  for (const std::int64_t batch : {1, 4096, 1 << 20, 1 << 26}) {
    for (const Bags& bags : each_layout(batch, 16)) {
      for (const Mode mode : {Mode::sum, Mode::mean, Mode::max}) {
        for (const std::size_t bytes : scratch_sizes(1000, bags, mode)) {
          EXPECT_LE(bytes, 32 * bags.nnz() + carries_and_rest) << bags.nnz() << " indices";
        }
      }
    }
  }
}

TEST(ScratchSizes, DoNotWrapAt32Bits) {
  for (const std::size_t nnz : {9000000, INT32_MAX - 1}) {
    const FixedBags bags{unread, static_cast<std::int64_t>(nnz), 1};
    // A row and a bag for each entry; for a max, also a winner for each element of the output.
    EXPECT_GE(transposed_bytes(bags, Mode::sum), 8 * nnz);
    EXPECT_LE(transposed_bytes(bags, Mode::sum), 9 * nnz);
    EXPECT_GE(transposed_bytes(bags, Mode::max, 256), nnz * 256 * 4);
    EXPECT_GE(transpose_scratch_bytes(bags, Mode::sum), 4 * nnz);
    const std::vector<std::size_t> sizes = scratch_sizes(bags.nnz(), bags, Mode::sum);
    EXPECT_LE(*std::max_element(sizes.begin(), sizes.end()), 32 * nnz);
  }
}

TEST(ScratchSizes, ExistForEveryShapeOfFixedBags) {
  const int index = 0;
  for (const Mode mode : {Mode::sum, Mode::mean, Mode::max, Mode::concat}) {
    for (const std::int64_t width : {1, 50, 4096}) {
      for (const std::int64_t batch : {0, 1, 3, 20'000}) {
        for (const std::int64_t hotness : {0, 1, 5, 100'000}) {
          const Matrix<const float> table{nullptr, 10, width};
          const FixedBags bags{&index, batch, hotness};
          EXPECT_LE(forward_scratch_bytes(table, bags, mode),
                    forward_and_transpose_scratch_bytes(table, bags, mode));
        }
      }
    }
  }
}

TEST(ScratchSizes, OfASetExistForEmptyBatchesAndGrowFromThere) {
  for (const std::int64_t width : {1, 50, 4096}) {
    const Matrix<const float> table{nullptr, 0, width};
    for (const Mode mode : all_modes) {
      std::vector<char> storage(table_set_bytes(2, 3));
      const TableSet<const float> set(Cpu{}, {table, table}, {{0, mode}, {1, mode}, {0, mode}},
                                      {storage.data(), storage.size()});
      const auto sizes = [&](const Bags& bags) -> std::vector<std::size_t> {
        const Matrix<const float> grad_output{nullptr, set.output_rows(bags), set.output_width()};
        const Matrix<const float> values{nullptr, bags.nnz(), width};
        return {transposed_bytes(set, bags),
                forward_scratch_bytes(set, bags),
                forward_and_transpose_scratch_bytes(set, bags),
                transpose_scratch_bytes(set, bags),
                backward_scratch_bytes(set, grad_output, bags.nnz()),
                step_scratch_bytes(set, grad_output, bags.nnz()),
                step_scratch_bytes(table, values, bags.nnz()),
                apply_scratch_bytes({{values, unread}, {values}})};
      };
      for (int layout = 0; layout < (mode == Mode::concat ? 2 : 3); ++layout) {
        const std::vector<std::size_t> full = sizes(each_layout(30000, 16)[layout]);
        for (const std::int64_t batch : {0, 3}) {
          const std::vector<std::size_t> empty = sizes(each_layout(batch, 0)[layout]);
          for (std::size_t call = 0; call < full.size(); ++call) {
            EXPECT_LT(empty[call], full[call]) << "call " << call << ", width " << width;
          }
        }
      }
    }
  }
}

TEST(ScratchSizes, RefuseImpossibleShapes) {
  const FixedBags bags{unread, 2, 2};
  EXPECT_THROW(transposed_bytes(bags, Mode::max), std::invalid_argument);
  EXPECT_THROW(forward_scratch_bytes(Matrix<float>{nullptr, 6, 0}, bags, Mode::sum),
               std::invalid_argument);
  EXPECT_THROW(backward_scratch_bytes(Matrix<float>{nullptr, 2, 4}, -1), std::invalid_argument);
}

// JAX sizes its buffers before any device has a description of the set.
TEST(ScratchSizes, OfASetDoNotDependOnItsDescription) {
  alignas(16) static const float rows[64] = {};
  const Matrix<const float> table{rows, 8, 8};
  for (const std::size_t count : {1, 3}) {
    const std::vector<Feature> features(count, {0, Mode::mean});
    std::vector<char> storage(table_set_bytes(1, count));
    const TableSet<const float> described(Cpu{}, std::vector{table}, features,
                                          {storage.data(), storage.size()});
    const detail::Tables bare({table}, features);
    for (const Bags& bags : each_layout(300'000, 2)) {
      EXPECT_EQ(forward_scratch_bytes(bare, bags), forward_scratch_bytes(described, bags));
      EXPECT_EQ(transpose_scratch_bytes(bare, bags), transpose_scratch_bytes(described, bags));
    }
  }
}

CUEMBED_TEST_SUITE(Scratch, Where::gpu);

TEST_P(Scratch, TooLittleIsRefused) {
  const DeviceBags bags(backend.where, random_batch(Bags::Layout::fixed, 100000, 4, 1000));
  const Memory storage(backend.where, transposed_bytes(bags.view, Mode::sum));
  for (const std::size_t bytes : {0, 1000}) {
    EXPECT_TRUE(backend.throws<std::invalid_argument>("scratch has " + std::to_string(bytes), [&] {
      backend.run(bytes, [&](const auto& device) {
        transpose(device, bags.view, 1000, Mode::sum, storage.buffer());
      });
    }));
  }
}

TEST_P(Scratch, CallsOnOneStreamMayShareItWithoutAWait) {
  const Dense table = random_matrix(900, 32);
  const Batch batch = randomly_weighted(random_batch(Bags::Layout::coo, 3000, 9, 900));
  const DeviceMatrix input(backend.where, table);
  const DeviceBags bags(backend.where, batch);
  const DeviceMatrix out(backend.where, 3000, 32);
  const DeviceMatrix grad(backend.where, 900, 32);
  const Memory storage = Memory::workspace(backend.where, transposed_bytes(bags.view, Mode::mean));
  backend.run(std::max(forward_and_transpose_scratch_bytes(input.view(), bags.view, Mode::mean),
                       backward_scratch_bytes(out.view(), batch.nnz())),
              [&](const auto& device) {
                for (int step = 0; step < 3; ++step) {
                  const Transposed t =
                      forward_and_transpose(device, input.as<float>(), bags.view, Mode::mean,
                                            out.view(), storage.buffer());
                  backward(device, out.as<float>(), t, grad.view());
                }
              });
  EXPECT_TRUE(matches(out.read(), reference::forward(table, batch, Mode::mean), DType::float32));
  EXPECT_EQ(grad.read(), backend.backward(out.read(), backend.transpose(batch, 900, Mode::mean)));
}

}  // namespace
}  // namespace cuembed::test

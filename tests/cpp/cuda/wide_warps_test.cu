// No NVIDIA GPU has warps of 64 lanes, so this reaches into the back end to plan for them.
#include <memory>
#include <numeric>
#include <vector>

#include "cuembed/detail/cuda/copy/group_copy.cuh"
#include "support/gpu.hpp"

namespace cuembed::detail::cuda {
namespace {

using WideWarps = test::GpuTest;

template <class T>
std::shared_ptr<T> on_gpu(const std::vector<T>& values) {
  T* data = nullptr;
  check(cudaMalloc(&data, values.size() * sizeof(T)), "to allocate");
  check(cudaMemcpy(data, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice),
        "to copy");
  return {data, cudaFree};
}

TEST_F(WideWarps, AGroupSelectGivesTheSameRows) {
  constexpr int rows = 37;
  constexpr int count = 1001;
  std::vector<int> indices(count);
  for (int i = 0; i < count; ++i) indices[i] = i * 7 % rows;
  const auto placed_indices = on_gpu(indices);
  for (const int width : {1, 2, 3, 4, 5, 12, 16, 50, 128, 1028}) {
    std::vector<float> table(rows * width);
    std::iota(table.begin(), table.end(), 1.0F);
    // One more row, which must stay as it is.
    std::vector<float> out((count + 1) * width, -1);
    std::vector<float> expected = out;
    for (int i = 0; i < count * width; ++i)
      expected[i] = table[indices[i / width] * width + i % width];

    const auto input = on_gpu(table);
    const auto output = on_gpu(out);
    CudaContext context(nullptr, {}, {{}, Operation::group_index_select});
    const IndexSelect select{Matrix<float>{input.get(), rows, width}, placed_indices.get(),
                             Matrix<float>{output.get(), count, width}};
    launch_group<64, 4096>(context, {select}, /*nan_if_bad=*/false);
    check(cudaMemcpy(out.data(), output.get(), out.size() * sizeof(float), cudaMemcpyDeviceToHost),
          "to copy");
    EXPECT_TRUE(out == expected) << "at width " << width;
  }
}

}  // namespace
}  // namespace cuembed::detail::cuda

// Few devices lack cooperative launches, so this reaches into the back end to do without them.
#include <cstdint>
#include <memory>
#include <random>
#include <vector>

#include "cuembed/detail/cuda/sort/transpose.cuh"
#include "cuembed/transpose.hpp"
#include "support/gpu.hpp"

namespace cuembed::detail::cuda {
namespace {

using Phased = test::GpuTest;

std::shared_ptr<char> zeros_on_gpu(std::size_t bytes) {
  char* data = nullptr;
  check(cudaMalloc(&data, bytes), "to allocate");
  check(cudaMemset(data, 0, bytes), "to clear");
  return {data, cudaFree};
}

struct Sorted {
  TransposeSummary summary;
  std::vector<char> storage;
};

Sorted sort_fixed_bags(const std::vector<int>& indices, std::int64_t num_rows, bool cooperative) {
  const std::size_t index_bytes = indices.size() * sizeof(int);
  const auto placed = zeros_on_gpu(index_bytes);
  check(cudaMemcpy(placed.get(), indices.data(), index_bytes, cudaMemcpyHostToDevice), "to copy");
  const FixedBags bags(reinterpret_cast<const int*>(placed.get()), indices.size() / 4, 4);
  const Lookups lookups = make_lookups(Operation::transpose, bags, Mode::sum, num_rows);

  Arena sizing;
  lay_out_transposed(sizing, lookups, {});
  Sorted sorted{{}, std::vector<char>(sizing.bytes_needed())};
  const auto storage = zeros_on_gpu(sorted.storage.size());
  Arena arena(storage.get());
  const TransposedView transposed = lay_out_transposed(arena, lookups, {});
  const std::size_t scratch_bytes = transpose_scratch_bytes(bags, Mode::sum);
  const auto scratch = zeros_on_gpu(scratch_bytes);
  CudaContext context(nullptr, {scratch.get(), scratch_bytes}, {{}, Operation::transpose});
  context.may_cooperate = cooperative;
  sort_by_row(context, lookups, transposed);

  check(cudaMemcpy(&sorted.summary, transposed.summary, sizeof(sorted.summary),
                   cudaMemcpyDeviceToHost),
        "to copy");
  check(cudaMemcpy(sorted.storage.data(), storage.get(), sorted.storage.size(),
                   cudaMemcpyDeviceToHost),
        "to copy");
  return sorted;
}

TEST_F(Phased, ALaunchForEachPhaseGivesTheSameTranspose) {
  std::mt19937 random(1);
  for (const int count : {100'000, 2'400'000}) {
    for (const int num_rows : {5, 10'000'000}) {
      std::vector<int> indices(count);
      for (int& index : indices) index = static_cast<int>(random() % num_rows);
      const Sorted one_by_one = sort_fixed_bags(indices, num_rows, false);
      EXPECT_EQ(one_by_one.summary.entries, count);
      EXPECT_EQ(one_by_one.storage, sort_fixed_bags(indices, num_rows, true).storage);
    }
  }
}

__global__ void __launch_bounds__(phase_max_threads) idle_kernel() {}

TEST_F(Phased, AKernelGetsNoMoreThanTheImitatedGpuHas) {
  const DeviceTraits gpu = device_traits(current_device());
  const KernelTraits kernel =
      traits_of(reinterpret_cast<const void*>(idle_kernel), current_device(), true);
  EXPECT_EQ(kernel.multiprocessors, gpu.multiprocessors);
  EXPECT_EQ(kernel.shared_bytes, static_cast<std::size_t>(gpu.shared_bytes));
  EXPECT_TRUE(gpu.capability >= 90 || (kernel.cluster_blocks == 1 && !kernel.may_start_early));

  const CudaContext context(nullptr, {}, {{}, Operation::transpose});
  launch(context, idle_kernel, {1, warp_lanes, kernel.shared_bytes});
  EXPECT_THROW(launch(context, idle_kernel, {1, warp_lanes, kernel.shared_bytes + 1024}),
               CudaError);
}

}  // namespace
}  // namespace cuembed::detail::cuda

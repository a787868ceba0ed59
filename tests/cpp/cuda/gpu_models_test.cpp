// Plans follow the GPU that runs them, and scratch that was sized without one is enough for any.
#include <gtest/gtest.h>

#include <cstdlib>
#include <vector>

#include "cuembed/detail/cuda/runtime/imitation.hpp"
#include "cuembed/detail/cuda/score/gemv_plan.hpp"
#include "support/gpu.hpp"

#if CUEMBED_WITH_CUDA
#include "cuembed/detail/cuda/runtime/device_traits.hpp"
#endif

namespace cuembed::detail::cuda {
namespace {

constexpr DeviceTraits h100{90, 132, 227 << 10};

std::vector<int> numbers(const DeviceTraits& traits) {
  return {traits.capability, traits.multiprocessors, traits.shared_bytes};
}

Tuning tuning_with(int multiprocessors) { return fit_tuning(tuning_for(90), multiprocessors); }

TEST(Imitation, TakesTheTraitsOfTheNamedGpu) {
  EXPECT_EQ(numbers(imitate("a100", h100)), (std::vector<int>{80, 108, 166912}));
  EXPECT_EQ(numbers(imitate("l4", h100)), (std::vector<int>{89, 58, 101376}));
  EXPECT_EQ(numbers(imitate("rtx4090", h100)), (std::vector<int>{89, 128, 101376}));
  EXPECT_EQ(numbers(imitate("", h100)), numbers(h100));
  EXPECT_EQ(numbers(imitate(nullptr, h100)), numbers(h100));
  EXPECT_THROW(imitate("h900", h100), std::invalid_argument);
}

TEST(Imitation, NeverAsksForMoreThanTheDeviceHas) {
  EXPECT_EQ(numbers(imitate("a100", imitate("l4", h100))), (std::vector<int>{80, 58, 101376}));
}

TEST(ChunkPlans, FillWholeWavesOfTheGpuAtHand) {
  const RowShape row{64, 4};
  const int resident = pick_chunk_shape(16, ChunkUse::runs).resident_blocks;
  for (const int multiprocessors : {16, 58, 108, 132, 188}) {
    const Tuning tuning = tuning_with(multiprocessors);
    EXPECT_EQ(plan_run_chunks(tuning, 100'000, 0, row).blocks, multiprocessors * resident);
    EXPECT_EQ(plan_run_chunks(tuning, 3'000'000, 0, row).blocks % (multiprocessors * resident), 0);
  }
}

TEST(ChunkPlans, HaveNoMoreBlocksOnAnyGpuThanScratchIsSizedFor) {
  for (const RowShape row : {RowShape{1, 8}, {8, 2}, {50, 4}, {256, 2}, {4096, 4}}) {
    for (std::int64_t entries = 1; entries < INT32_MAX; entries += entries / 3 + 1) {
      const int bound = plan_run_chunks(tuning_with(any_multiprocessors), entries, 0, row).blocks;
      for (int multiprocessors = 1; multiprocessors < 400; ++multiprocessors) {
        ASSERT_LE(plan_run_chunks(tuning_with(multiprocessors), entries, 0, row).blocks, bound)
            << entries << " entries of width " << row.width << " on " << multiprocessors;
      }
    }
  }
}

TEST(GemvPlans, FillOneWaveOfTheGpuAtHand) {
  for (const int multiprocessors : {16, 58, 108, 132}) {
    const auto wave = static_cast<unsigned>(multiprocessors * gemv_resident_blocks);
    const ProductShape one_long_sum{1, std::int64_t{wave} << 16, 2};
    const GemvPlan plan = plan_score_rows(GemvTuning(multiprocessors), one_long_sum, 8);
    EXPECT_EQ(plan.early_blocks, wave);
    EXPECT_EQ(plan.splits.value(), wave);
  }
}

TEST(GemvPlans, SplitNoFurtherOnAnyGpuThanScratchIsSizedFor) {
  for (std::int64_t rows = 1; rows < 1 << 22; rows += rows / 2 + 1) {
    for (std::int64_t width = 8; width < 1 << 22; width = 3 * width + 8) {
      const Matrix<const float16> matrix{nullptr, rows, width};
      for (const bool transposed : {false, true}) {
        const ProductShape shape = product_shape(matrix, transposed);
        const std::size_t bytes = gemv_scratch(matrix, transposed);
        for (const int multiprocessors : {1, 16, 58, 108, 128, 132, 148, 188, 256}) {
          const GemvTuning tuning(multiprocessors);
          for (const VectorForm vector : {VectorForm::like_matrix, VectorForm::other}) {
            const GemvPlan plan = transposed ? plan_score_columns(tuning, shape, 8)
                                             : plan_score_rows(tuning, shape, 8, vector);
            if (plan.splits.value() == 1) continue;
            ASSERT_LE(plan.results * plan.splits.value() * sizeof(float), bytes)
                << rows << " x " << width << " on " << multiprocessors;
          }
        }
      }
    }
  }
}

#if CUEMBED_WITH_CUDA
using ThisGpu = test::GpuTest;

TEST_F(ThisGpu, IsPlannedForAsItIsOrAsTheOneThatItImitates) {
  cudaDeviceProp found{};
  check(cudaGetDeviceProperties(&found, current_device()), "to describe a device");
  const DeviceTraits expected =
      imitate(std::getenv(imitation_variable),  // NOLINT(concurrency-mt-unsafe)
              {10 * found.major + found.minor, found.multiProcessorCount,
               static_cast<int>(found.sharedMemPerBlockOptin)});
  const DeviceTraits traits = device_traits(current_device());
  EXPECT_EQ(numbers(traits), numbers(expected));
  EXPECT_EQ(tuning_of(traits).multiprocessors, expected.multiprocessors);
}
#endif

}  // namespace
}  // namespace cuembed::detail::cuda

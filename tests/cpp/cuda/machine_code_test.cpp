// When the Python module says that the driver has to compile its kernels.
#include "../../../bindings/gpu/machine_code.hpp"

#include <gtest/gtest.h>

namespace cuembed::python {
namespace {

constexpr const char* release = "80-real,90-real,100-real,120";

bool warns(const char* architectures, int capability) {
  return !ptx_notice(architectures, capability, 13000, 13000).empty();
}

TEST(PtxNotice, IsNotGivenWhereMachineCodeRuns) {
  for (const int capability : {80, 86, 89, 90, 100, 103, 120, 121}) {
    EXPECT_FALSE(warns(release, capability)) << capability;
  }
  EXPECT_FALSE(warns("80", 89));
  EXPECT_FALSE(warns("80,90a", 90));
  EXPECT_FALSE(warns("native", 90));
}

TEST(PtxNotice, IsGivenWhereOnlyPtxRuns) {
  EXPECT_TRUE(warns("80", 90));
  EXPECT_TRUE(warns("90-virtual", 90));
  EXPECT_TRUE(warns("80-virtual,89", 86));
  EXPECT_TRUE(warns(release, 130));
}

TEST(PtxNotice, PromisesNoCompilationWithoutPtxForTheGpu) {
  EXPECT_FALSE(warns("80-real", 90));
  EXPECT_FALSE(warns("90", 80));
}

TEST(PtxNotice, NamesTheStallOrTheOldDriverAndTheRemedy) {
  using testing::IsSubstring;
  EXPECT_PRED_FORMAT2(IsSubstring, "stall", ptx_notice("80", 90, 13000, 13020));
  EXPECT_PRED_FORMAT2(IsSubstring, "CUDAARCHS=90 pip", ptx_notice("80", 90, 13000, 13020));
  EXPECT_PRED_FORMAT2(IsSubstring, "driver for CUDA 13.0 cannot compile the PTX of CUDA 13.2",
                      ptx_notice("80", 90, 13020, 13000));
}

}  // namespace
}  // namespace cuembed::python

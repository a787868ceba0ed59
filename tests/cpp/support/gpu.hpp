// Tests that need a GPU skip without one, or fail under --require-gpu.
#pragma once

#include <gtest/gtest.h>

namespace cuembed::test {

/// Call it from `SetUp`, so that the test's body does not run.
void skip_without_gpu();

class GpuTest : public testing::Test {
 protected:
  void SetUp() override { skip_without_gpu(); }
};

}  // namespace cuembed::test

#include <cstdlib>
#include <iostream>
#include <string>

#include "cuembed/detail/cuda/runtime/imitation.hpp"
#include "support/gpu.hpp"

#if CUEMBED_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace {

bool gpu_is_required = false;

/// Empty if there is a GPU.
std::string why_no_gpu() {
#if CUEMBED_WITH_CUDA
  int devices = 0;
  const cudaError_t status = cudaGetDeviceCount(&devices);
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
#else
  return "this build has no CUDA back end";
#endif
}

/// Returns whether the library knows a GPU of that name.
bool start_imitating(const std::string& name) {
  using namespace cuembed::detail::cuda;
  try {
    imitate(name.c_str(), {});
  } catch (const std::invalid_argument& error) {
    std::cerr << error.what() << "\n";
    return false;
  }
  return setenv(imitation_variable, name.c_str(), 1) == 0;  // NOLINT(concurrency-mt-unsafe)
}

}  // namespace

void cuembed::test::skip_without_gpu() {
  const std::string reason = why_no_gpu();
  if (reason.empty()) return;
  if (gpu_is_required) FAIL() << "--require-gpu, but there is no GPU: " << reason;
  GTEST_SKIP() << "No GPU: " << reason;
}

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  for (int i = 1; i < argc; ++i) {
    const std::string argument = argv[i];
    if (argument == "--require-gpu") {
      gpu_is_required = true;
    } else if (argument.rfind("--imitate-gpu=", 0) == 0) {
      if (!start_imitating(argument.substr(argument.find('=') + 1))) return 2;
    } else if (argument != "--help") {
      std::cerr << "Unknown argument " << argument
                << ": expected --require-gpu, --imitate-gpu=NAME or --gtest_*\n";
      return 2;
    }
  }
  return RUN_ALL_TESTS();
}

// Whether a build has machine code for a GPU, and what to tell the user if it has not.
#pragma once

#include <sstream>
#include <string>

#include "cuembed/detail/base/errors.hpp"

namespace cuembed::python {

/// `architectures` are CMake's, with commas between, as in "80-real,90". Versions are CUDA's own
/// numbers, as in 13020. The result is empty unless the driver has to compile the kernels.
inline std::string ptx_notice(const std::string& architectures, int capability, int runtime,
                              int driver) {
  bool has_ptx = false;
  std::istringstream list(architectures);
  for (std::string entry; std::getline(list, entry, ',');) {
    int built = 0;
    // CMake's "native" and "all" do not say what they came to.
    if (!(std::istringstream(entry) >> built)) return {};
    if (built > capability) continue;
    const auto has = [&](const char* suffix) { return entry.find(suffix) != std::string::npos; };
    // Machine code also runs on the later GPUs of its major version.
    if (!has("-virtual") && built / 10 == capability / 10) return {};
    has_ptx = has_ptx || !has("-real");
  }
  if (!has_ptx) return {};
  const auto version = [](int number) {
    return detail::join_text(number / 1000, ".", number % 1000 / 10);
  };
  const std::string consequence =
      driver >= runtime
          ? "so the driver compiles the kernels. The first call of each kind and element type can "
            "stall for 10 to 20 seconds, until the driver's cache on disk has it"
          : detail::join_text("and a driver for CUDA ", version(driver),
                              " cannot compile the PTX of CUDA ", version(runtime));
  return detail::join_text("this build of cuembed is for architectures ", architectures,
                           " and has no machine code for sm_", capability, ", ", consequence,
                           ". To avoid that, install it again: CUDAARCHS=", capability,
                           " pip install --force-reinstall --no-cache-dir <the source folder, "
                           "archive or git URL>");
}

}  // namespace cuembed::python

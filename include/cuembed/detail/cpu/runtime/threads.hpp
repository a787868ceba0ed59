// The default thread count of a CPU call.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <stdexcept>
#include <thread>

#if defined(__linux__)
#include <sched.h>
#endif

#include "cuembed/detail/base/errors.hpp"
#include "cuembed/detail/cpu/tuning.hpp"

namespace cuembed::detail::cpu {

inline int usable_cores() {
#if defined(__linux__)
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

/// `CUEMBED_NUM_THREADS`, or else the cores that the process may run on, as first seen.
inline int default_threads() {
  static const int threads = [] {
    const char* text = std::getenv("CUEMBED_NUM_THREADS");  // NOLINT(concurrency-mt-unsafe)
    if (text == nullptr || *text == '\0') return usable_cores();
    char* end = nullptr;
    const std::int64_t asked = std::strtoll(text, &end, 10);
    if (*end != '\0' || asked < 1) {
      throw std::invalid_argument(
          join_text("CUEMBED_NUM_THREADS is '", text, "', expected a positive integer"));
    }
    return static_cast<int>(std::min<std::int64_t>(asked, tuning::max_threads));
  }();
  return threads;
}

}  // namespace cuembed::detail::cpu

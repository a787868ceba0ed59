// Tells a forked child from its parent.
#pragma once

#include <cstdint>

#if !defined(_WIN32)
#include <unistd.h>
#endif

namespace cuembed::python {

inline std::int64_t process_id() {
#if defined(_WIN32)
  return 0;
#else
  return getpid();
#endif
}

}  // namespace cuembed::python

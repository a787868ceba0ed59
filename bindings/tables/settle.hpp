// A call may be given the array that a cache stands before. It must still see the table as it is.
#pragma once

#include <cstdint>

#include "cuembed/detail/base/checks.hpp"
#include "runtime/call.hpp"

namespace cuembed::python {

class BoundCache;

enum class Access : std::uint8_t { read, write };

/// Has every cache over this host memory but `own` write its changes back and, before a write,
/// forget its rows.
void settle_caches(const detail::Region& memory, Access access, const BoundCache* own = nullptr);

inline void settle_caches(const Call& call, InMatrix rows, Access access) {
  if (!call.place().on_gpu()) settle_caches(detail::region("", rows), access);
}

/// A cache is known from when it is whole until it is destroyed. Returns whether it shares memory
/// with another, which is then told so too.
bool remember_cache(BoundCache& cache);
void forget_cache(BoundCache& cache);

}  // namespace cuembed::python

// A call may be given the host array of a cached table, and must then see the rows' latest values.
#pragma once

#include <cstdint>

#include "cuembed/detail/base/checks.hpp"
#include "runtime/call.hpp"

namespace cuembed::python {

class BoundCache;

enum class Access : std::uint8_t { read, write };

/// Makes every cache over this host memory, except `own`, write its changes back. Before a write,
/// those caches are emptied too.
void sync_caches(const detail::Region& memory, Access access, const BoundCache* own = nullptr);

inline void sync_caches(const Call& call, InMatrix rows, Access access) {
  if (!call.device().on_gpu()) sync_caches(detail::region("", rows), access);
}

/// Registers a fully constructed cache. Returns whether it shares memory with another cache, which
/// is then marked as shared too.
bool remember_cache(BoundCache& cache);
void forget_cache(BoundCache& cache);

}  // namespace cuembed::python

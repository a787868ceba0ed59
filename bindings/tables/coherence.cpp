#include "tables/coherence.hpp"

#include <set>
#include <utility>
#include <vector>

#include "tables/cache.hpp"

namespace cuembed::python {
namespace {

/// The GIL guards it. Never destroyed: a cache may outlive it.
std::set<BoundCache*>& live_caches() {
  static auto* all = new std::set<BoundCache*>;
  return *all;
}

}  // namespace

void sync_caches(const detail::Region& memory, Access access, const BoundCache* own) {
  // A write-back lets other threads run, so the caches are first found, and kept alive.
  std::vector<std::pair<BoundCache*, nb::object>> found;
  for (BoundCache* cache : live_caches()) {
    if (cache != own && overlap(cache->memory(), memory)) {
      found.emplace_back(cache, nb::find(cache));
    }
  }
  for (const auto& [cache, alive] : found) {
    cache->sync_host(access == Access::write);
    if (access == Access::write) cache->count_write();
  }
}

bool remember_cache(BoundCache& cache) {
  bool shares_memory = false;
  for (BoundCache* other : live_caches()) {
    if (!overlap(other->memory(), cache.memory())) continue;
    other->mark_shared();
    shares_memory = true;
  }
  live_caches().insert(&cache);
  return shares_memory;
}

void forget_cache(BoundCache& cache) { live_caches().erase(&cache); }

}  // namespace cuembed::python

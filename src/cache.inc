// Instantiates the operations on a cache, for the including file's `ThisDevice`.
#include "cuembed/detail/ops/cache.hpp"

namespace cuembed::detail {

template std::shared_ptr<Cache> run_place_cache(const ThisDevice&, InMatrix, std::int64_t, Buffer);
template void run_flush(const ThisDevice&, const SetLayout&);
template void run_invalidate(const ThisDevice&, const SetLayout&);
template void run_carry_state(const ThisDevice&, const SetLayout&, StateShape, float*, Buffer);
template void run_prefetch(const ThisDevice&, const SetLayout&, const Bags&,
                           const std::function<ThisDevice()>&);
template void run_write_stats(const ThisDevice&, const SetLayout&, CacheStats*);

}  // namespace cuembed::detail

// Instantiates the operations that depend on no table's format, for the including file's
// `ThisDevice`.
#include "cuembed/detail/ops/cache.hpp"
#include "cuembed/detail/ops/forward.hpp"
#include "cuembed/detail/ops/gradients/merge.hpp"
#include "cuembed/detail/ops/gradients/stored_grads.hpp"
#include "cuembed/detail/ops/gradients/update.hpp"
#include "cuembed/detail/ops/gradients/weights_grad.hpp"
#include "cuembed/detail/ops/table_set.hpp"

namespace cuembed::detail {

template Transposed run_forward<AnyTraits>(const ThisDevice&, const Tables&, const Bags&, OutMatrix,
                                           Sums, std::nullptr_t);
template Transposed run_forward<AnyTraits>(const ThisDevice&, const Tables&, const Bags&, OutMatrix,
                                           Sums, Buffer);
template Transposed run_transpose<AnyTraits>(const ThisDevice&, const Tables&, const Bags&, Buffer);
template Transposed run_merge(const ThisDevice&, const Tables&, const std::vector<Transposed>&,
                              const MergedBatch&, Buffer);
template Transposed run_scatter(const ThisDevice&, const Transposed&, const ScatteredRows&, Buffer);
template void run_weights_grad<AnyTraits>(const ThisDevice&, InMatrix, const Tables&, const Bags&,
                                          OutFloats);
template void run_to_coo(const ThisDevice&, const Transposed&, OutIntegers, OutIntegers, OutFloats);
template void run_upload_set(const ThisDevice&, Tables&, Buffer);
template SortedGrads sort_stored_grads(Context<ThisDevice>&, const Tables&, const StoredBatch&);
template void run_reset_state(const ThisDevice&, const std::vector<StateArray>&, const StateLayout&,
                              float*);

template std::shared_ptr<Cache> run_make_cache(const ThisDevice&, const Table&, std::int64_t,
                                               Buffer);
template void run_flush(const ThisDevice&, const Cache&);
template void run_invalidate(const ThisDevice&, const Cache&);
template void run_carry_state(const ThisDevice&, Cache&, StateShape, float*, Buffer);
template void run_prefetch(const ThisDevice&, const Tables&, const Bags&,
                           const std::function<ThisDevice()>&);
template void run_write_stats(const ThisDevice&, const Cache&, CacheStats*);

}  // namespace cuembed::detail

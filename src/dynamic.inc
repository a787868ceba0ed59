// Instantiates the operations on dynamic tables, for the including file's `ThisDevice`.
#include "cuembed/detail/ops/dynamic/edits.hpp"

namespace cuembed::detail {

template Batches resolve_ids(Context<ThisDevice>&, const Tables&, const Batches&, bool);
template void stamp_transpose(Context<ThisDevice>&, const Tables&, const TransposedView&,
                              const std::uint32_t*);
template void follow_rows(Context<ThisDevice>&, const Tables&, const Transposed&);
template void advance_clocks(Context<ThisDevice>&, const Tables&, const std::int32_t*);

template void run_make_dynamic(const ThisDevice&, Dynamic&, std::int64_t, DType,
                               const DynamicOptions&);
template void run_reserve(const ThisDevice&, Dynamic&, std::int64_t);
template void run_set_initial_key(const ThisDevice&, Dynamic&, std::uint64_t);
template void run_carry_state(const ThisDevice&, Dynamic&, const void*, StateShape,
                              const std::vector<StateArray>&);
template void run_drop_state(const ThisDevice&, Dynamic&, const void*);

template void run_read_rows(const ThisDevice&, const Tables&, InIntegers, OutMatrix);
template void run_assign(const ThisDevice&, const Tables&, InIntegers, InMatrix);
template void run_remove(const ThisDevice&, const Tables&, InIntegers, std::int64_t);
template void run_unpin(const ThisDevice&, const Tables&);
template void run_copy_rows(const ThisDevice&, const CopyNumberedRows&);
template void run_restore(const ThisDevice&, const Dynamic&, const StoredIds&);
template DynamicCounters run_read_counters(const ThisDevice&, const Dynamic&);
template ListedIds run_list_ids(const ThisDevice&, const Dynamic&);

}  // namespace cuembed::detail

// Instantiates the operations that only move or write rows, for the including file's `ThisDevice`.
#include "cuembed/detail/ops/fill.hpp"
#include "cuembed/detail/ops/group_select.hpp"
#include "cuembed/detail/ops/jagged.hpp"

namespace cuembed::detail {

template void run_group_select(const ThisDevice&, const std::vector<IndexSelect>&, bool);
template void run_dense_to_jagged(const ThisDevice&, const InDense&, InIntegers, OutMatrix,
                                  InIntegers, const Window&);
template void run_jagged_to_dense(const ThisDevice&, InMatrix, InIntegers, const OutDense&,
                                  std::uint64_t, const Window&);
template void run_bag_ids(const ThisDevice&, InIntegers, std::int64_t, OutIntegers, std::int64_t);
template void run_fill(const ThisDevice&, OutMatrix, const init::Distribution&, const init::Rows&);

}  // namespace cuembed::detail

// Instantiates top-k, for the including file's `ThisDevice`.
#include "cuembed/detail/ops/top_k.hpp"

namespace cuembed::detail {

template void run_top_k(const ThisDevice&, const SearchedTable&, InMatrix, std::int64_t,
                        const TopKResults&, const TopKOptions&);

}  // namespace cuembed::detail

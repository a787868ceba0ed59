// Instantiates the group index add, for the including file's `ThisDevice`.
#include "cuembed/detail/ops/group_add.hpp"

namespace cuembed::detail {

template void run_group_add(const ThisDevice&, const std::vector<IndexAdd<const float>>&, bool);
template void run_group_add(const ThisDevice&, const std::vector<IndexAdd<const float16>>&, bool);
template void run_group_add(const ThisDevice&, const std::vector<IndexAdd<const bfloat16>>&, bool);
template void run_group_add(const ThisDevice&, const std::vector<IndexAdd<const double>>&, bool);

}  // namespace cuembed::detail

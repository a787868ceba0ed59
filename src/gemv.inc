// Instantiates the matrix-vector product, for the including file's `ThisDevice`.
#include "cuembed/detail/ops/gemv.hpp"

namespace cuembed::detail {

template void run_gemv(const ThisDevice&, Matrix<const float>, bool, InFloats, OutFloats);
template void run_gemv(const ThisDevice&, Matrix<const float16>, bool, InFloats, OutFloats);
template void run_gemv(const ThisDevice&, Matrix<const bfloat16>, bool, InFloats, OutFloats);
template void run_gemv(const ThisDevice&, Matrix<const double>, bool, InFloats, OutFloats);

}  // namespace cuembed::detail

// Instantiates what depends on the element type, for the including file's `ThisDevice` and
// `ThisElement`.
#include "cuembed/detail/ops/gradients/norms.hpp"
#include "cuembed/detail/ops/gradients/row_dots.hpp"
#include "cuembed/detail/ops/gradients/update.hpp"
#include "cuembed/detail/ops/pooling.hpp"

namespace cuembed::detail {

template void pool_group<MatrixRows<ThisElement>, AnyTraits>(Context<ThisDevice>&, const Tables&,
                                                             const FormatGroup&, const Pooling&);
template void run_backward<AnyTraits>(const ThisDevice&, const Tables&, Matrix<const ThisElement>,
                                      const Transposed&, const SmallVector<CompressedGrad>&,
                                      GradForm);
template void run_squared_norms(const ThisDevice&, const Tables&, Matrix<const ThisElement>,
                                const Transposed&, double*);
template void dot_rows<ThisElement, AnyTraits>(Context<ThisDevice>&, const Tables&,
                                               const TableLookups&, InMatrix, OutFloats,
                                               const std::uint32_t*);
template void run_step(const ThisDevice&, const Update<BuiltInRule>&, const Tables&,
                       Matrix<const ThisElement>, const Transposed&);
template void run_apply<ThisElement>(const ThisDevice&, const Update<BuiltInRule>&, const Tables&,
                                     const SmallVector<StoredGrad>&);

}  // namespace cuembed::detail

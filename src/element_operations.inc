// Instantiates the operations that depend on the element type, for the including file's
// `ThisDevice` and `ThisElement`.
#include "cuembed/ops/backward.hpp"
#include "cuembed/ops/forward.hpp"
#include "cuembed/ops/weights_grad.hpp"

namespace cuembed::detail {

template Transposed run_forward(const ThisDevice&, Matrix<const ThisElement>, const Bags&, Mode,
                                OutMatrix, Sums, const Buffer*);
template void run_backward(const ThisDevice&, Matrix<const ThisElement>, const Transposed&,
                           const CompressedGrad&, GradForm);
template void run_weights_grad(const ThisDevice&, InMatrix, Matrix<const ThisElement>, const Bags&,
                               Mode, OutFloats);

}  // namespace cuembed::detail

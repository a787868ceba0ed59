// Instantiates the operations that depend on the element type, for the including file's
// `ThisDevice` and `ThisElement`.
#include "cuembed/detail/ops/apply.hpp"
#include "cuembed/detail/ops/forward.hpp"
#include "cuembed/detail/ops/set_forward.hpp"
#include "cuembed/detail/ops/weights_grad.hpp"

namespace cuembed::detail {

template Transposed run_forward(const ThisDevice&, Matrix<const ThisElement>, const Bags&, Mode,
                                OutMatrix, Sums, const Buffer*, const SetLayout*);
template void run_backward(const ThisDevice&, Matrix<const ThisElement>, const Transposed&,
                           const CompressedGrad&, GradForm);
template void run_weights_grad(const ThisDevice&, InMatrix, Matrix<const ThisElement>, const Bags&,
                               Mode, OutFloats, const SetLayout*);

template Transposed run_set_forward<ThisDevice, ThisElement>(const ThisDevice&, const SetLayout&,
                                                             const Bags&, OutMatrix, Sums,
                                                             const Buffer*);
template void run_set_backward(const ThisDevice&, const SetLayout&, Matrix<const ThisElement>,
                               const Transposed&, const std::vector<CompressedGrad>&, GradForm);
template void run_step(const ThisDevice&, const Update<BuiltInRule<Wide<ThisElement>>>&,
                       const SetLayout&, Matrix<const ThisElement>, const Transposed&);
template void run_apply<ThisDevice, ThisElement>(const ThisDevice&,
                                                 const Update<BuiltInRule<Wide<ThisElement>>>&,
                                                 const SetLayout&, const std::vector<StoredGrad>&);

}  // namespace cuembed::detail

/// The gradient of a forward's weights. Errors are as in forward.hpp.
#pragma once

#include "cuembed/detail/cuda/scratch/scratch.hpp"
#include "cuembed/detail/ops/declarations.hpp"

#if !defined(CUEMBED_PRECOMPILED)
#include "cuembed/detail/ops/weights_grad.hpp"
#endif

namespace cuembed {

/// Writes `bags.nnz()` numbers to `out`: zeros for absent entries. Bags without weights count as
/// weighted by ones. `grad_output` has the shape of the forward's output, in any float type.
/// `Mode::max` is refused.
template <class Device, class T>
void weights_grad(const Device& device, InMatrix grad_output, Matrix<T> table, const Bags& bags,
                  Mode mode, OutFloats out) {
  detail::run_weights_grad(device, grad_output, detail::as_input(table), bags, mode, out);
}

/// The `Cuda::scratch` that `weights_grad` needs; 0 but for a mean.
inline std::size_t weights_grad_scratch_bytes(const Bags& bags, Mode mode) {
  return detail::cuda::weights_grad_scratch(bags, mode);
}

}  // namespace cuembed

/// The gradient of a forward's weights. Errors are as in forward.hpp.
#pragma once

#include "cuembed/detail/cuda/scratch/operations.hpp"
#include "cuembed/detail/ops/declarations.hpp"

#if !defined(CUEMBED_PRECOMPILED)
#include "cuembed/detail/ops/gradients/weights_grad.hpp"
#endif

namespace cuembed {

/// Writes `bags.nnz()` numbers to `out`: zeros for absent entries. Bags without weights count as
/// weighted by ones. `grad_output` has the shape of the forward's output, in any float type.
/// `table` is a `Matrix<T>`, a `CachedTable<T>` or a `DynamicTable<T>`. `Mode::max` is refused.
template <class Device, class Table>
void weights_grad(const Device& device, InMatrix grad_output, const Table& table, const Bags& bags,
                  Mode mode, OutFloats out) {
  detail::run_weights_grad<detail::CompiledFor<Table>>(device, grad_output,
                                                       detail::Tables(table, mode), bags, out);
}

/// The `Cuda::scratch` for `weights_grad`. For a `Matrix` it is 0 but for a mean, or for a large
/// batch of wide rows, which is faster with room for a sort.
inline std::size_t weights_grad_scratch_bytes(const detail::Table& table, const Bags& bags,
                                              Mode mode) {
  return detail::cuda::weights_grad_scratch(detail::Tables(table, mode), bags);
}

/// The least for any `Matrix`. The result is the same with either size.
inline std::size_t weights_grad_scratch_bytes(const Bags& bags, Mode mode) {
  return weights_grad_scratch_bytes(InMatrix(), bags, mode);
}

}  // namespace cuembed

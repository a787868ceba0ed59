/// The gradient of a table, from the gradient of a forward's output and that batch's transpose.
///
/// `grad_output` is `t.output_rows()` x width; a stride of 0 repeats one row. Each row's sum runs
/// in float32 (float64 for such a gradient) in a fixed order and is rounded once, to the output's
/// type.
#pragma once

#include "cuembed/detail/cuda/scratch/scratch.hpp"
#include "cuembed/detail/ops/declarations.hpp"
#include "cuembed/transpose.hpp"

#if !defined(CUEMBED_PRECOMPILED)
#include "cuembed/detail/ops/backward.hpp"
#endif

namespace cuembed {

/// Writes all of `out`, which is `t.num_rows()` x width.
template <class Device, class T>
void backward(const Device& device, Matrix<T> grad_output, const Transposed& t, OutMatrix out) {
  detail::run_backward(device, detail::as_input(grad_output), t, {nullptr, out},
                       detail::GradForm::full);
}

/// Adds to the rows of `out` that the batch names, and leaves the others alone.
template <class Device, class T>
void backward_accumulate(const Device& device, Matrix<T> grad_output, const Transposed& t,
                         OutMatrix out) {
  detail::run_backward(device, detail::as_input(grad_output), t, {nullptr, out},
                       detail::GradForm::accumulated);
}

/// Writes one row for each distinct row of the batch. A capacity of `t.nnz()` is always enough, and
/// `t.summary()` has the exact count. Too small a capacity is reported as a bad offset is.
template <class Device, class T>
void backward_compressed(const Device& device, Matrix<T> grad_output, const Transposed& t,
                         const CompressedGrad& grad) {
  detail::run_backward(device, detail::as_input(grad_output), t, grad,
                       detail::GradForm::compressed);
}

/// The `Cuda::scratch` that each of these needs for a batch of `nnz` indices.
inline std::size_t backward_scratch_bytes(InMatrix grad_output, std::int64_t nnz) {
  return detail::cuda::backward_scratch(grad_output, nnz);
}

}  // namespace cuembed

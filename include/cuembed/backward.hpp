/// The gradient of a table, from the gradient of a forward's output and that batch's transpose.
///
/// `grad_output` is `t.output_rows()` x width; a stride of 0 repeats one row. Each row's sum runs
/// in float32 (float64 for such a gradient) in a fixed order and is rounded once, to the output's
/// type.
#pragma once

#include "cuembed/detail/cuda/scratch/operations.hpp"
#include "cuembed/detail/ops/declarations.hpp"
#include "cuembed/transpose.hpp"

#if !defined(CUEMBED_PRECOMPILED)
#include "cuembed/detail/ops/gradients/backward.hpp"
#endif

namespace cuembed {

namespace detail {

/// The table is known only by the transpose's rows and by the width of the gradient, or under max
/// that of the winners.
template <class Device, class T>
void lone_backward(const Device& device, Matrix<T> grad_output, const Transposed& t,
                   const CompressedGrad& grad, GradForm form) {
  const std::int64_t width =
      t.mode() == Mode::max ? TransposedAccess::shape(t).winner_columns : grad_output.width;
  run_backward<CompiledFor<InMatrix>>(device, Tables::of_shape(t.num_rows(), width),
                                      as_input(grad_output), t, grad, form);
}

}  // namespace detail

/// Writes all of `out`, which is `t.num_rows()` x width.
template <class Device, class T>
void backward(const Device& device, Matrix<T> grad_output, const Transposed& t, OutMatrix out) {
  detail::lone_backward(device, grad_output, t, {nullptr, out}, detail::GradForm::full);
}

/// Adds to the rows of `out` that the batch names, and leaves the others alone.
template <class Device, class T>
void backward_accumulate(const Device& device, Matrix<T> grad_output, const Transposed& t,
                         OutMatrix out) {
  detail::lone_backward(device, grad_output, t, {nullptr, out}, detail::GradForm::accumulated);
}

/// Writes one row for each distinct row of the batch. A capacity of `t.nnz()` is always enough, and
/// `t.summary()` has the exact count. Too small a capacity is reported as a bad offset is.
template <class Device, class T>
void backward_compressed(const Device& device, Matrix<T> grad_output, const Transposed& t,
                         const CompressedGrad& grad) {
  detail::lone_backward(device, grad_output, t, grad, detail::GradForm::compressed);
}

/// The `Cuda::scratch` that each of these needs for a batch of `nnz` indices.
inline std::size_t backward_scratch_bytes(InMatrix grad_output, std::int64_t nnz) {
  return detail::cuda::runs_scratch(grad_output, nnz);
}

}  // namespace cuembed

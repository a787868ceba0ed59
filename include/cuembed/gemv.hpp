/// A matrix times a vector, to score one query against a table.
///
///     cuembed::Matrix<const __half> table{data, rows, width};
///     cuembed::gemv(cuembed::Cuda{stream, scratch, errors}, table, query, scores);
///
/// The matrix, the vector and the result may each be of any float type. Sums run in float32
/// (float64 for such a matrix) and are rounded once. A vector has at most 2^30 elements, and a sum
/// of none is zero. `out` overlaps no input. Bad arguments throw `std::invalid_argument`.
#pragma once

#include "cuembed/detail/cuda/score/gemv_plan.hpp"
#include "cuembed/detail/ops/declarations.hpp"

#if !defined(CUEMBED_PRECOMPILED)
#include "cuembed/detail/ops/gemv.hpp"
#endif

namespace cuembed {

/// `vector` has `matrix.width` numbers, and `out` gets `matrix.rows`.
template <class Device, class T>
void gemv(const Device& device, Matrix<T> matrix, InFloats vector, OutFloats out) {
  detail::run_gemv(device, detail::as_input(matrix), false, vector, out);
}

/// The matrix's transpose times `vector`, which has `matrix.rows` numbers; `out` gets
/// `matrix.width`. So this is the call for a column-major matrix.
template <class Device, class T>
void gemv_transposed(const Device& device, Matrix<T> matrix, InFloats vector, OutFloats out) {
  detail::run_gemv(device, detail::as_input(matrix), true, vector, out);
}

/// The `Cuda::scratch` of these calls; 0 unless the sums are few and long. They read only sizes and
/// the type.
inline std::size_t gemv_scratch_bytes(InMatrix matrix) {
  return detail::cuda::gemv_scratch(matrix, false);
}

inline std::size_t gemv_transposed_scratch_bytes(InMatrix matrix) {
  return detail::cuda::gemv_scratch(matrix, true);
}

}  // namespace cuembed

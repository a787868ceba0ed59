/// Tables of 8 or 4 bits a number, for serving. They have no gradient.
///
///     cuembed::Matrix<std::uint8_t> packed{bytes, rows, cuembed::packed_row_bytes(format, width)};
///     cuembed::QuantizedMatrix small = cuembed::quantize(device, table, format, packed);
///     cuembed::forward(device, small, bags, cuembed::Mode::sum, out);
///
/// `Quantization` describes the formats. Rows that PyTorch has packed need only a view:
/// `QuantizedMatrix{bytes, Quantization::int8, rows, width}`. Each call works in float32 on the
/// numbers that `dequantize` gives, and is otherwise as for a plain table. On the GPU it is
/// fastest if the width is a multiple of 8 and rows are aligned to 8 bytes (4 for int4).
#pragma once

#include "cuembed/detail/cuda/score/gemv_plan.hpp"
#include "cuembed/detail/ops/declarations.hpp"
#include "cuembed/table_set.hpp"

#if !defined(CUEMBED_PRECOMPILED)
#include "cuembed/detail/ops/quantize.hpp"
#endif

namespace cuembed {

/// Writes `packed`, which is `table.rows` x `packed_row_bytes(format, table.width)`, and returns
/// its view. Each number becomes the nearest that its row's scale and bias allow. It takes no
/// scratch.
///
/// A row with NaN or infinity, or too large for its scale and bias, is a `std::invalid_argument`
/// that gives its number. The CPU throws the first and leaves `packed` incomplete; the GPU records
/// one for `CudaErrors` and packs each such row as NaNs.
template <class Device, class T>
QuantizedMatrix quantize(const Device& device, Matrix<T> table, Quantization format,
                         Matrix<std::uint8_t> packed) {
  return detail::run_quantize(device, detail::as_input(table), format, packed);
}

/// `out` is `table.rows` x `table.width`, of any float type. It takes no scratch.
template <class Device>
void dequantize(const Device& device, const QuantizedMatrix& table, OutMatrix out) {
  detail::run_dequantize(device, table, out);
}

template <class Device>
void gemv(const Device& device, const QuantizedMatrix& matrix, InFloats vector, OutFloats out) {
  detail::run_quantized_gemv(device, matrix, vector, out);
}

/// A set of `QuantizedMatrix` tables, whose formats may differ.
using QuantizedTableSet = TableSet<Quantized>;

inline std::size_t gemv_scratch_bytes(const QuantizedMatrix& matrix) {
  return detail::cuda::gemv_scratch(detail::as_planned(matrix), false);
}

}  // namespace cuembed

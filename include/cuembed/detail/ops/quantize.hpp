#pragma once

#include "cuembed/detail/cpu/runtime/row_teams.hpp"
#include "cuembed/detail/ops/gemv.hpp"
#include "cuembed/detail/tables/quantized/packing.hpp"

#if defined(__CUDACC__)
#include "cuembed/detail/cuda/runtime/row_teams.cuh"
#endif

namespace cuembed::detail {

template <class Device, class T>
QuantizedMatrix run_quantize(const Device& device, Matrix<const T> table, Quantization format,
                             Matrix<std::uint8_t> packed) {
  constexpr Operation operation = Operation::quantize;
  check_table(operation, "table", table, Context<Device>::on_gpu);
  const QuantizedMatrix result{packed.data, format, table.rows, table.width, packed.stride};
  check_table(operation, "packed", result);
  const std::int64_t bytes = packed_row_bytes(format, table.width);
  require(packed.rows == table.rows && packed.width == bytes, operation, "packed is ", packed.rows,
          " x ", packed.width, ", expected ", table.rows, " x ", bytes);
  check_rows_apart(operation, "packed", packed.rows, packed.width, packed.stride);
  check_apart(operation, region("packed", result), region("table", table));

  Context<Device> context(device, operation);
  run_row_teams(context, table.rows, table.width, PackRows<T>{table, format, packed});
  return result;
}

template <class Device>
void run_dequantize(const Device& device, const QuantizedMatrix& table, OutMatrix out) {
  constexpr Operation operation = Operation::dequantize;
  check_table(operation, "table", table, Context<Device>::on_gpu);
  check_output(operation, "out", out, table.rows, table.width);
  check_apart(operation, region("out", out), region("table", table));

  Context<Device> context(device, operation);
  with_source(table, [&](auto source) {
    run_row_teams(context, table.rows, table.width, UnpackRows<decltype(source)>{source, out});
  });
}

template <class Device>
void run_quantized_gemv(const Device& device, const QuantizedMatrix& matrix, InFloats vector,
                        OutFloats out) {
  const ProductShape shape = product_shape(as_planned(matrix), false);
  const OutMatrix results = checked_product<Context<Device>>(matrix, shape, vector, out);
  Context<Device> context(device, Operation::gemv);
  if (shape.is_empty()) return zero_rows(context, results);
  with_source(matrix, [&](auto source) { score_rows(context, source, vector, out); });
}

}  // namespace cuembed::detail

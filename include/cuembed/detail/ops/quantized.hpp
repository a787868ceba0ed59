#pragma once

#include "cuembed/detail/cpu/runtime/row_teams.hpp"
#include "cuembed/detail/ops/forward.hpp"
#include "cuembed/detail/ops/gemv.hpp"
#include "cuembed/detail/ops/set_forward.hpp"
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
void run_quantized_forward(const Device& device, const QuantizedMatrix& table, const Bags& bags,
                           Mode mode, OutMatrix out) {
  const Lookups lookups = checked_forward<Context<Device>>(table, bags, mode, out);
  Context<Device> context(device, Operation::forward);
  check_entries(context, lookups);
  const Lookups ordered = in_bag_order(context, lookups);
  with_source(table, [&](auto source) {
    pool_rows(context, ordered, source, mode, out, Sums::wide, nullptr);
  });
  fill_bad_bags(context, BadBags{lookups, out});
}

template <class Device>
void run_quantized_set_forward(const Device& device, const SetLayout& layout, const Bags& bags,
                               OutMatrix out) {
  const SetFacts& set = SetAccess::on(Operation::forward, layout, Context<Device>::on_gpu);
  const SetLookups lookups = checked_set_forward(set, bags, out);
  Context<Device> context(device, Operation::forward);
  const SetLookups ordered = checked_in_bag_order(context, lookups);
  with_format(set.quantization, [&](auto format) {
    pool_features<QuantizedRows<decltype(format)>>(context, set, ordered, out, Sums::wide, nullptr);
  });
  fill_bad_bags(context, BadSetBags{lookups, out});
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

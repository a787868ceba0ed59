#include "tables/quantized.hpp"

#include <array>

#include "ops/operations.hpp"

namespace cuembed::python {
namespace {

constexpr std::array<const char*, 4> format_names{"int8", "int4", "fp8_e4m3", "fp8_e5m2"};

Quantization read_format(const Call& call, nb::handle format) {
  return static_cast<Quantization>(read_choice(call, {format, "format"}, format_names));
}

/// The most columns that a packed row of this many bytes holds.
std::int64_t columns_in(Quantization format, std::int64_t bytes) {
  return (bytes - packed_row_bytes(format, 0)) * (format == Quantization::int4 ? 2 : 1);
}

nb::tuple call_shape(nb::handle frameworks, const nb::tuple& described) {
  Call call("QuantizedTable", frameworks, {{described[0], "packed_rows"}}, nb::none());
  const Packed table(call, described, "packed_rows");
  return nb::make_tuple(table.matrix.rows, table.matrix.width);
}

std::int64_t call_row_bytes(nb::handle frameworks, nb::handle width, nb::handle format) {
  const Call call("row_bytes", frameworks, {{width, "width"}}, nb::none());
  const std::int64_t columns = read_integer(call, {width, "width"}).value_or(0);
  call.require(columns >= 1 && columns <= 1 << 30, "width is ", nb::repr(width).c_str(),
               ", expected 1 to 2^30");
  return packed_row_bytes(read_format(call, format), columns);
}

nb::tuple call_quantize(nb::handle frameworks, nb::handle table_object, nb::handle format_name,
                        nb::handle stream) {
  Call call("quantize", frameworks, {{table_object, "table"}}, stream);
  const Quantization format = read_format(call, format_name);
  const Array table = read_table(call, table_object);
  call.refuse_under_capture("it", "waits for the GPU");
  const InMatrix rows = table.matrix();
  const std::int64_t bytes = packed_row_bytes(format, rows.width);
  const Array packed = call.allocate({rows.rows, bytes}, "uint8");
  const Matrix<std::uint8_t> out{static_cast<std::uint8_t*>(packed.data()), rows.rows, bytes};
  call.run(no_scratch, [&](const auto& device) {
    with_typed(rows, [&](auto typed) { quantize(device, typed, format, out); });
  });
  call.wait();
  return nb::make_tuple(packed.object(), rows.width);
}

nb::object call_dequantize(nb::handle frameworks, const nb::tuple& described, nb::handle out_object,
                           nb::handle out_dtype, nb::handle stream) {
  Call call("dequantize", frameworks, {{described[0], "table"}}, stream);
  const Packed table(call, described, "table");
  const Output out(call, out_object, {table.matrix.rows, table.matrix.width},
                   read_dtype(call, {out_dtype, "out_dtype"}).value_or(DType::float32));
  call.run(no_scratch, [&](const auto& device) { dequantize(device, table.matrix, out.matrix()); });
  return out.written();
}

}  // namespace

Packed::Packed(Call& call, const nb::tuple& described, const char* name)
    : array(read_packed_rows(call, {described[0], name})) {
  const Quantization format = read_format(call, described[1]);
  const char* const format_name = format_names.at(static_cast<std::size_t>(format));
  call.require_shape(array.ndim() == 2 && columns_in(format, array.extent(1)) >= 1, name, array,
                     "(rows, bytes), where a row of ", format_name, " has ",
                     packed_row_bytes(format, 1), " bytes or more");
  const std::int64_t most = columns_in(format, array.extent(1));
  const std::int64_t width = read_integer(call, {described[2], "width"}).value_or(most);
  call.require(width >= 1 && width <= most && packed_row_bytes(format, width) == array.extent(1),
               "width is ", width, ", but the ", array.extent(1), " bytes of a row of ", name,
               " hold ", most, " columns of ", format_name);
  check_width(call, name, width);
  matrix = {static_cast<const std::uint8_t*>(array.data()), format, array.extent(0), width,
            array.matrix().stride};
}

void check_trainable(const Call& call, const detail::Tables& tables) {
  if (!tables.has_quantized) return;
  call.fail(PyExc_TypeError, tables.is_set() ? "a set with a quantized table" : "a quantized table",
            " is only for forward, and has no gradient or update; ",
            "train the table's dequantize(), and quantize that again");
}

void bind_quantized(nb::module_& module) {
  define(module, "quantized_shape", call_shape);
  define(module, "packed_row_bytes", call_row_bytes);
  define(module, "quantize", call_quantize);
  define(module, "dequantize", call_dequantize);
}

}  // namespace cuembed::python

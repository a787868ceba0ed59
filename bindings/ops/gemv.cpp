#include "cuembed/gemv.hpp"

#include "ops/operations.hpp"
#include "runtime/arguments.hpp"
#include "tables/settle.hpp"

namespace cuembed::python {
namespace {

/// A table, or else the transpose of one. It is never copied.
Array read_matrix(Call& call, nb::handle object) {
  const Argument argument{object, "matrix"};
  if (const Framework& framework = call.framework_of(argument)) {
    Array array = call.import(argument, framework);
    const bool is_readable = !call.place().on_gpu() || array.is_aligned();
    if (array.ndim() == 2 && array.float_type() && is_readable && !array.is_copy()) {
      if (array.row_stride() || array.strides()[0] == 1 || array.extent(0) == 1) return array;
      call.fail(PyExc_ValueError, "matrix has shape ", to_text(array.shape()), " and strides ",
                to_text(array.strides()),
                ", expected contiguous rows or columns; it is never copied");
    }
  }
  // This says what is wrong with it.
  return read_table(call, object, argument.name);
}

nb::object call_gemv(nb::handle frameworks, nb::handle matrix_object, nb::handle vector_object,
                     nb::handle out_object, nb::handle out_dtype, nb::handle stream) {
  Call call("gemv", frameworks, {{matrix_object, "matrix"}}, stream);
  const Array matrix = read_matrix(call, matrix_object);
  check_width(call, "matrix", matrix.extent(matrix.row_stride() ? 1 : 0));
  const Array vector = read_gradient(call, vector_object, "vector");
  check_shape(call, "vector", vector, {matrix.extent(1)});
  InMatrix rows = matrix.matrix();
  const DType result_type = read_dtype(call, {out_dtype, "out_dtype"}).value_or(rows.dtype);
  const Output out(call, out_object, {matrix.extent(0)}, result_type);
  const OutFloats scores{out.matrix().data, out.matrix().dtype};

  const bool is_transposed = !matrix.row_stride();
  if (is_transposed) rows = {rows.data, rows.dtype, rows.width, rows.rows, matrix.strides()[1]};
  settle_caches(call, rows, Access::read);
  if (call.is_on_side_stream()) call.keep_until_done(matrix);
  call.run(
      [&] {
        return is_transposed ? gemv_transposed_scratch_bytes(rows) : gemv_scratch_bytes(rows);
      },
      with_typed(rows, [&](const auto& device, auto typed) {
        if (is_transposed) return gemv_transposed(device, typed, vector.input_floats(), scores);
        gemv(device, typed, vector.input_floats(), scores);
      }));
  return out.written();
}

}  // namespace

void bind_gemv(nb::module_& module) { define(module, "gemv", call_gemv); }

}  // namespace cuembed::python

#include "cuembed/gemv.hpp"

#include "ops/operations.hpp"
#include "runtime/arguments.hpp"
#include "tables/table.hpp"

namespace cuembed::python {
namespace {

/// Takes a matrix with contiguous rows or contiguous columns. It is never copied.
Array read_matrix(Call& call, nb::handle object) {
  const Argument argument{object, "matrix"};
  if (const Framework& framework = call.framework_of(argument)) {
    Array array = call.import(argument, framework);
    const bool is_readable = !call.device().on_gpu() || array.is_aligned();
    if (array.ndim() == 2 && array.float_type() && is_readable && !array.is_copy()) {
      if (array.row_stride() || array.strides()[0] == 1 || array.extent(0) == 1) return array;
      call.fail(PyExc_ValueError, "matrix has shape ", to_text(array.shape()), " and strides ",
                to_text(array.strides()),
                ", expected contiguous rows or columns; it is never copied");
    }
  }
  // The matrix is unusable, and this raises the error that says why.
  return read_table(call, object, argument.name);
}

nb::object call_gemv(nb::handle frameworks, nb::handle matrix_object, nb::handle vector_object,
                     nb::handle out_object, nb::handle out_dtype, nb::handle stream) {
  Call call("gemv", frameworks, {primary_array({matrix_object, "matrix"})}, stream);
  const auto multiply = [&](std::int64_t rows, std::int64_t width, DType dtype,
                            const auto& scratch_bytes, const auto& product) {
    const Array vector = read_gradient(call, vector_object, "vector");
    check_shape(call, "vector", vector, {width});
    const Output out(call, out_object, {rows},
                     read_dtype(call, {out_dtype, "out_dtype"}).value_or(dtype));
    const OutFloats scores{out.matrix().data, out.matrix().dtype};
    call.run(scratch_bytes,
             [&](const auto& device) { product(device, vector.input_floats(), scores); });
    return out.written();
  };
  if (is_packed(matrix_object)) {
    const Packed packed(call, nb::borrow<nb::tuple>(matrix_object), "matrix");
    const QuantizedMatrix& rows = packed.matrix;
    return multiply(
        rows.rows, rows.width, DType::float32, [&] { return gemv_scratch_bytes(rows); },
        [&](const auto& device, InFloats vector, OutFloats out) {
          gemv(device, rows, vector, out);
        });
  }
  const Array matrix = read_matrix(call, matrix_object);
  const bool is_transposed = !matrix.row_stride();
  InMatrix rows = matrix.matrix();
  if (is_transposed) rows = {rows.data, rows.dtype, rows.width, rows.rows, matrix.strides()[1]};
  check_width(call, "matrix", rows.width);
  sync_caches(call, rows, Access::read);
  if (call.is_on_side_stream()) call.keep_until_done(matrix);
  return multiply(
      matrix.extent(0), matrix.extent(1), rows.dtype,
      [&] { return detail::cuda::gemv_scratch(rows, is_transposed); },
      [&](const auto& device, InFloats vector, OutFloats out) {
        with_typed(
            rows, [&](auto typed) { detail::run_gemv(device, typed, is_transposed, vector, out); });
      });
}

}  // namespace

void bind_gemv(nb::module_& module) { define(module, "gemv", call_gemv); }

}  // namespace cuembed::python

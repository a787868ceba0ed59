#include "arguments.hpp"

#include <string_view>

namespace cuembed::python {
namespace {

constexpr const char* float_types = "float32, float16, bfloat16 or float64";

[[noreturn]] void refuse_type(const Call& call, const char* name, const std::string& found,
                              const char* expected) {
  call.fail(PyExc_TypeError, name, " has type ", found, ", expected ", expected);
}

std::string class_name(nb::handle object) { return nb::inst_name(object).c_str(); }

/// An array of rows that is used where it lies.
Array read_in_place(Call& call, Argument argument, const Framework& framework) {
  const char* name = argument.name;
  if (!framework) refuse_type(call, name, class_name(argument.object), "an array with __dlpack__");
  Array array = call.import(argument, framework);
  if (!array.float_type()) refuse_type(call, name, array.type_name(), float_types);
  call.require(!array.is_copy(), name, " was exported as a copy, but is only ever used in place");
  call.require(array.is_aligned(), name, " is not aligned to the size of its elements");
  if (!array.row_stride()) {
    call.fail(PyExc_ValueError, name, " has shape ", to_text(array.shape()), " and strides ",
              to_text(array.strides()),
              ", expected contiguous rows, evenly spaced (row-major); it is never copied");
  }
  return array;
}

enum class Content : std::uint8_t { integers, weights, rows };

bool is_ready(const Array& array, Content content) {
  const bool has_type =
      content == Content::integers ? array.has_index_type() : array.float_type().has_value();
  if (!has_type || !array.is_aligned()) return false;
  return content == Content::rows ? array.row_stride().has_value() : array.is_contiguous();
}

Array read_small(Call& call, Argument argument, Content content) {
  const bool integers = content == Content::integers;
  const Framework framework = call.framework_of(argument);
  if (Array array = framework ? call.import(argument, framework, true) : Array()) {
    // The caller may have passed a temporary.
    if (call.is_on_side_stream()) call.keep_until_done(array);
    if (is_ready(array, content)) return array;
    if (integers ? !array.holds_integers() : !array.holds_floats()) {
      refuse_type(call, argument.name, array.type_name(), integers ? "integers" : "floats");
    }
    // Before a broadcast view of any size is expanded.
    call.require(content == Content::rows || array.size() <= INT32_MAX, argument.name, " has ",
                 array.size(), " entries, but a call takes fewer than 2^31");
  }
  Array converted = call.convert(argument, framework, integers);
  call.require(is_ready(converted, content), argument.name, " could not be made contiguous");
  return converted;
}

}  // namespace

std::optional<std::int64_t> read_integer(const Call& call, Argument argument) {
  if (!argument.is_given()) return {};
  PyObject* object = argument.object.ptr();
  const nb::object number = nb::steal(PyBool_Check(object) ? nullptr : PyNumber_Index(object));
  if (!number.is_valid()) {
    PyErr_Clear();
    refuse_type(call, argument.name, class_name(argument.object), "an integer");
  }
  std::int64_t value = 0;
  if (!nb::try_cast(number, value)) {
    call.fail(PyExc_ValueError, argument.name, " is ", nb::str(number).c_str(),
              ", which does not fit in 64 bits");
  }
  return value;
}

std::optional<DType> read_dtype(const Call& call, Argument argument) {
  if (!argument.is_given()) return {};
  const nb::str text(argument.object);
  const std::string_view name = text.c_str();
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16, DType::float64}) {
    if (name == name_of(dtype)) return dtype;
  }
  call.fail(PyExc_TypeError, argument.name, " is ", name, ", expected ", float_types);
}

Array read_table(Call& call, nb::handle table) {
  const Argument argument{table, "table"};
  Array array = read_in_place(call, argument, call.framework_of(argument));
  if (array.ndim() != 2 || array.extent(1) == 0) {
    call.fail(PyExc_ValueError, "table has shape ", to_text(array.shape()),
              ", expected (rows, width) with a width of 1 or more");
  }
  return array;
}

Array read_integers(Call& call, Argument argument) {
  return read_small(call, argument, Content::integers);
}

Array read_weights(Call& call, nb::handle weights) {
  return read_small(call, {weights, "weights"}, Content::weights);
}

Array read_gradient(Call& call, nb::handle grad_output) {
  return read_small(call, {grad_output, "grad_output"}, Content::rows);
}

void check_shape(const Call& call, const char* name, const Array& array, const Shape& expected) {
  if (array.has_shape(expected)) return;
  call.fail(PyExc_ValueError, name, " has shape ", to_text(array.shape()), ", expected ",
            to_text(expected));
}

Output::Output(Call& call, nb::handle out, const Shape& shape, DType dtype) : given_(out) {
  if (out.is_none()) {
    array_ = call.allocate(shape, name_of(dtype));
    return;
  }
  const Argument argument{out, "out"};
  framework_ = call.framework_of(argument);
  array_ = read_in_place(call, argument, framework_);
  call.require(!array_.is_read_only(), "out is read-only, expected a writable array");
  call.require(nb::cast<bool>(framework_.adapter.attr("is_mutable")),
               "out is read-only, as every JAX array is immutable; leave it out for a new array");
  check_shape(call, "out", array_, shape);
}

nb::object Output::written() const {
  if (given_.is_none()) return array_.object();
  framework_.adapter.attr("mark_written")(given_);
  return nb::borrow(given_);
}

}  // namespace cuembed::python

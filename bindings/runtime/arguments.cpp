#include "runtime/arguments.hpp"

#include <string_view>

#include "tables/coherence.hpp"

namespace cuembed::python {
namespace {

constexpr const char* float_types = "float32, float16, bfloat16 or float64";

[[noreturn]] void refuse_type(const Call& call, const char* name, const std::string& found,
                              const char* expected) {
  call.fail(PyExc_TypeError, name, " has type ", found, ", expected ", expected);
}

std::string class_name(nb::handle object) { return nb::inst_name(object).c_str(); }

/// Imports an array of rows that the call uses in place, and so may not copy.
Array read_in_place(Call& call, Argument argument, const Framework& framework,
                    bool is_packed = false) {
  const char* name = argument.name;
  if (!framework) refuse_type(call, name, class_name(argument.object), "an array with __dlpack__");
  Array array = call.import(argument, framework);
  if (is_packed ? !array.holds_bytes() : !array.float_type()) {
    refuse_type(call, name, array.type_name(), is_packed ? "uint8" : float_types);
  }
  call.require(!array.is_copy(), name, " was exported as a copy, but is only ever used in place");
  call.require(array.is_aligned() || !call.device().on_gpu(), name,
               " is not aligned to the size of its elements");
  if (!array.row_stride()) {
    call.fail(PyExc_ValueError, name, " has shape ", to_text(array.shape()), " and strides ",
              to_text(array.strides()),
              ", expected contiguous rows, evenly spaced (row-major); it is never copied");
  }
  if (call.is_on_side_stream()) call.keep_until_done(array);
  return array;
}

enum class Content : std::uint8_t { integers, weights, rows };

bool is_ready(const Array& array, Content content) {
  const bool has_type =
      content == Content::integers ? array.has_index_type() : array.float_type().has_value();
  if (!has_type || !array.is_aligned()) return false;
  return content == Content::rows ? array.row_stride().has_value() : array.is_contiguous();
}

Array read_small(Call& call, Argument argument, Array array, Content content) {
  const bool integers = content == Content::integers;
  if (array) {
    if (is_ready(array, content)) return array;
    if (integers ? !array.holds_integers() : !array.holds_floats()) {
      refuse_type(call, argument.name, array.type_name(), integers ? "integers" : "floats");
    }
    // This comes before the conversion, which would expand a broadcast view of any size.
    call.require(content == Content::rows || array.size() <= INT32_MAX, argument.name, " has ",
                 array.size(), " entries, but a call takes fewer than 2^31");
  }
  Array converted = call.convert(argument, call.framework_of(argument), integers);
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

int read_choice(const Call& call, Argument argument, const std::array<const char*, 4>& names) {
  const bool is_text = nb::isinstance<nb::str>(argument.object);
  for (int i = 0; is_text && i < 4; ++i) {
    if (PyUnicode_CompareWithASCIIString(argument.object.ptr(), names[i]) == 0) return i;
  }
  call.fail(is_text ? PyExc_ValueError : PyExc_TypeError, argument.name, " is ",
            nb::repr(argument.object).c_str(), ", expected '", names[0], "', '", names[1], "', '",
            names[2], "' or '", names[3], "'");
}

Mode read_mode(const Call& call, nb::handle mode) {
  constexpr Mode modes[] = {Mode::sum, Mode::mean, Mode::max, Mode::concat};
  return modes[read_choice(call, {mode, "mode"}, {"sum", "mean", "max", "concat"})];
}

std::optional<std::int64_t> read_capacity(const Call& call, nb::handle capacity) {
  const std::optional<std::int64_t> given = read_integer(call, {capacity, "capacity"});
  if (given) {
    call.require(*given >= 0 && *given <= INT32_MAX, "capacity is ", *given,
                 ", expected 0 or more and below 2^31");
  } else {
    call.refuse_under_capture("a compressed gradient", "without a capacity waits for the GPU");
  }
  return given;
}

void check_width(const Call& call, const char* name, std::int64_t width) {
  call.require(width <= 1 << 30, name, " has width ", width, ", expected 1 to 2^30");
}

void check_sortable(const Call& call, std::int64_t rows) {
  call.require(rows < UINT32_MAX, "a transpose takes fewer than 2^32 - 1 rows, got ", rows);
}

Array read_table(Call& call, nb::handle table, const char* name) {
  const Argument argument{table, name};
  Array array = read_in_place(call, argument, call.framework_of(argument));
  call.require_shape(array.ndim() == 2 && array.extent(1) > 0, name, array,
                     "(rows, width) with a width of 1 or more");
  check_width(call, name, array.extent(1));
  sync_caches(call, array.matrix(), Access::read);
  return array;
}

Array read_packed_rows(Call& call, Argument argument) {
  return read_in_place(call, argument, call.framework_of(argument), true);
}

Array import_small(Call& call, Argument argument) {
  const Framework& framework = call.framework_of(argument);
  Array array = framework ? call.import(argument, framework, Call::Origin::convertible) : Array();
  // The caller may have passed a temporary.
  if (array && call.is_on_side_stream()) call.keep_until_done(array);
  return array;
}

Array read_integers(Call& call, Argument argument, Array imported) {
  return read_small(call, argument, std::move(imported), Content::integers);
}

Array read_integers(Call& call, Argument argument) {
  return read_integers(call, argument, import_small(call, argument));
}

Array read_ids(Call& call, Argument argument) {
  Array array = import_small(call, argument);
  const bool is_unsigned = array && !array.has_index_type() && array.type_name() == "uint64";
  if (array && !is_unsigned) return read_integers(call, argument, std::move(array));
  if (is_unsigned) array.read_as_signed();
  if (is_unsigned && is_ready(array, Content::integers)) return array;
  const nb::object bits = call.as_signed(argument);
  return read_integers(call, {bits, argument.name});
}

Array read_weights(Call& call, nb::handle weights) {
  const Argument argument{weights, "weights"};
  return read_small(call, argument, import_small(call, argument), Content::weights);
}

Array read_gradient(Call& call, nb::handle gradient, const char* name) {
  return read_small(call, {gradient, name}, import_small(call, {gradient, name}), Content::rows);
}

Array as_type(Call& call, Array gradient, const char* name, DType dtype) {
  if (gradient.float_type() == dtype) return gradient;
  return read_gradient(call, call.cast(name, gradient, dtype), name);
}

void check_shape(const Call& call, const char* name, const Array& array, const Shape& expected) {
  if (array.has_shape(expected)) return;
  call.fail(PyExc_ValueError, name, " has shape ", to_text(array.shape()), ", expected ",
            to_text(expected));
}

void check_writable(const Call& call, const char* name, const Array& array, const char* advice) {
  if (const Framework& owner = call.framework_of({array.object(), name}); !owner.is_mutable) {
    call.fail(PyExc_ValueError, name, " is read-only, as every ", owner.name(),
              " array is immutable; ", advice);
  }
  call.require(!array.is_read_only(), name, " is read-only, expected a writable array");
}

Output::Output(Call& call, nb::handle out, const Shape& shape, DType dtype, const char* name)
    : given_(out) {
  if (out.is_none()) {
    array_ = call.allocate(shape, name_of(dtype));
    return;
  }
  const Argument argument{out, name};
  framework_ = call.framework_of(argument);
  array_ = read_in_place(call, argument, framework_);
  check_writable(call, name, array_, "leave it out for a new array");
  check_shape(call, name, array_, shape);
  sync_caches(call, array_.matrix(), Access::write);
}

nb::object Output::written() const {
  if (given_.is_none()) return array_.object();
  framework_.adapter.attr("mark_written")(given_);
  return nb::borrow(given_);
}

}  // namespace cuembed::python

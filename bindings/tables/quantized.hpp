// The packed rows of a quantized table, as an argument.
#pragma once

#include "cuembed/quantized.hpp"
#include "runtime/arguments.hpp"

namespace cuembed::python {

/// Whether a table argument is the tuple that `Packed` takes, and not a caller's tuple of rows.
inline bool is_packed(nb::handle table) {
  return PyTuple_CheckExact(table.ptr()) && PyTuple_Size(table.ptr()) >= 3 &&
         nb::isinstance<nb::str>(PyTuple_GetItem(table.ptr(), 1));
}

struct Packed {
  /// `described` holds the array of bytes, the format's name, and the width or None. A table of raw
  /// ids has their map as a fourth.
  Packed(Call& call, const nb::tuple& described, const char* name);

  /// Never copied.
  Array array;
  QuantizedMatrix matrix;
};

/// Refuses tables of which any is quantized.
void check_trainable(const Call& call, const detail::Tables& tables);

}  // namespace cuembed::python

// The packed rows of a quantized table, as an argument.
#pragma once

#include "cuembed/quantized.hpp"
#include "runtime/arguments.hpp"

namespace cuembed::python {

struct Packed {
  /// `described` holds the array of bytes, the format's name, and the width or None.
  Packed(Call& call, const nb::tuple& described, const char* name);

  /// Never copied.
  Array array;
  QuantizedMatrix matrix;
};

void check_quantized_sums(const Call& call, nb::handle sum_dtype);
[[noreturn]] void refuse_training(const Call& call);

}  // namespace cuembed::python

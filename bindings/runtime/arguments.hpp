// Python arguments as the C++ API takes them. What cannot be taken is refused by name.
#pragma once

#include <array>
#include <optional>

#include "cuembed/detail/base/bags.hpp"
#include "runtime/call.hpp"

namespace cuembed::python {

/// Empty for None. Bools and floats are refused.
std::optional<std::int64_t> read_integer(const Call& call, Argument argument);
/// Empty for None. Takes the name of one of the four float types.
std::optional<DType> read_dtype(const Call& call, Argument argument);

/// The index of the argument, a string, among `names`.
int read_choice(const Call& call, Argument argument, const std::array<const char*, 4>& names);
Mode read_mode(const Call& call, nb::handle mode);
/// Empty for None. The call must then wait for the count, so None is refused under capture.
std::optional<std::int64_t> read_capacity(const Call& call, nb::handle capacity);

inline DType wide_type(DType dtype) { return dtype == DType::float64 ? dtype : DType::float32; }

/// Limits that the operations check too, but only after their results have been allocated.
void check_width(const Call& call, const char* name, std::int64_t width);
void check_sortable(const Call& call, std::int64_t rows);

/// These two never copy the array.
Array read_table(Call& call, nb::handle table, const char* name = "table");
Array read_packed_rows(Call& call, Argument argument);

/// Small inputs, which are copied if their type or layout needs it.
Array read_integers(Call& call, Argument argument);
/// The same for raw ids, of which every 64-bit pattern is one.
Array read_ids(Call& call, Argument argument);
/// `read_integers` in two steps, so that sizes can be added up before anything is copied. The first
/// gives no array for a list.
Array import_small(Call& call, Argument argument);
Array read_integers(Call& call, Argument argument, Array imported);
Array read_weights(Call& call, nb::handle weights);
Array read_gradient(Call& call, nb::handle gradient, const char* name = "grad_output");
/// The gradient itself if it has that type, and otherwise a copy.
Array as_type(Call& call, Array gradient, const char* name, DType dtype);

void check_shape(const Call& call, const char* name, const Array& array, const Shape& expected);

/// `advice` ends the message if the array is of a framework of immutable arrays, such as JAX.
void check_writable(const Call& call, const char* name, const Array& array, const char* advice);

/// The caller's `out`, which is never copied, or a new array if that is None.
class Output {
 public:
  Output(Call& call, nb::handle out, const Shape& shape, DType dtype, const char* name = "out");

  OutMatrix matrix() const { return array_.matrix(); }
  /// Tells the framework of the write, and gives what the call returns.
  nb::object written() const;

 private:
  nb::handle given_;
  Framework framework_;
  Array array_;
};

}  // namespace cuembed::python

// An array imported through DLPack.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cuembed/detail/base/views.hpp"
#include "runtime/dlpack.hpp"

namespace cuembed::python {

namespace nb = nanobind;

using Shape = std::vector<std::int64_t>;

/// The tuple of `convert(item)` for each item.
template <class T, class Convert>
nb::tuple tuple_of(const std::vector<T>& items, const Convert& convert) {
  auto tuple = nb::steal<nb::tuple>(PyTuple_New(static_cast<Py_ssize_t>(items.size())));
  if (!tuple.is_valid()) throw nb::python_error();
  Py_ssize_t index = 0;
  for (const T& item : items) PyTuple_SetItem(tuple.ptr(), index++, convert(item).release().ptr());
  return tuple;
}

/// Formats a shape as Python prints a tuple.
std::string to_text(const Shape& shape);
nb::tuple to_tuple(const Shape& shape);
const char* name_of(DType dtype);

/// The CPU, or one CUDA device.
struct DeviceId {
  int gpu = -1;

  bool on_gpu() const { return gpu >= 0; }
  bool operator!=(DeviceId other) const { return gpu != other.gpu; }
  std::string text() const { return on_gpu() ? "cuda:" + std::to_string(gpu) : "cpu"; }
};

/// The functions behind a type's `__dlpack_c_exchange_api__`, or null if we can use none.
const dlpack::ExchangeApi* exchange_api(nb::handle capsule);

dlpack::Device device_of(nb::handle object, const dlpack::ExchangeApi* api);

/// Keeps the producer's memory alive, and must be destroyed with the GIL held. A default-made one
/// stands for an argument that was not given.
class Array {
 public:
  Array() = default;
  /// Through `api` if there is one. Otherwise `stream` is passed on to `__dlpack__`.
  Array(nb::handle object, const dlpack::ExchangeApi* api, std::optional<std::intptr_t> stream);

  /// A borrowed export is much cheaper, but keeps nothing alive, and is valid only until Python
  /// code runs. Empty if `api` has no such export.
  static std::optional<Array> peek(nb::handle object, const dlpack::ExchangeApi* api);

  /// A borrowed export that lasts, for an object that itself keeps its memory alive.
  static Array of_plain(nb::handle object, const dlpack::ExchangeApi& api);

  explicit operator bool() const { return object_.is_valid(); }
  const nb::object& object() const { return object_; }
  /// For a bfloat16 array that could be exported only as its bits.
  void restore_bfloat16(nb::handle original);

  /// Takes uint64 for the int64 of the same bits.
  void read_as_signed() { tensor_.dtype.code = dlpack::signed_integer; }

  dlpack::Device device() const { return tensor_.device; }
  int ndim() const { return tensor_.ndim; }
  std::int64_t extent(int axis) const { return extents()[axis]; }
  Shape shape() const { return {extents(), extents() + ndim()}; }
  bool has_shape(const Shape& shape) const;
  std::int64_t size() const { return product(ndim()); }
  /// The product of all the axes but the last.
  std::int64_t rows() const { return product(ndim() - 1); }

  bool is_read_only() const { return (flags_ & dlpack::read_only) != 0; }
  bool is_copy() const { return (flags_ & dlpack::copied) != 0; }

  std::string type_name() const;
  int element_bits() const { return tensor_.dtype.bits; }
  bool holds_integers() const;
  bool holds_floats() const;
  bool holds_bytes() const;
  bool has_index_type() const;
  /// Empty unless the elements are of one of the library's float types.
  std::optional<DType> float_type() const;

  bool is_aligned() const;
  bool is_contiguous() const;
  /// The step between rows, if each row is contiguous and the step is always the same.
  std::optional<std::int64_t> row_stride() const;
  Shape strides() const;
  /// Whether it has the type of `earlier`, and the memory and shape of `known`, which is what
  /// `earlier.matrix()` gave when that was imported.
  bool is_same_view(const Array& earlier, const OutMatrix& known) const;

  void* data() const { return static_cast<char*>(tensor_.data) + tensor_.byte_offset; }
  /// The array must be contiguous.
  Buffer bytes() const;
  // These views need an array whose type and layout have been checked.
  OutMatrix matrix() const;
  OutFloats floats() const;
  OutIntegers integers() const;
  InFloats input_floats() const;
  InIntegers input_integers() const;

 private:
  static constexpr int most_copied_axes = 3;

  const std::int64_t* extents() const { return has_copied_axes_ ? copied_shape_ : tensor_.shape; }
  /// Only if `tensor_` has strides.
  const std::int64_t* steps() const { return has_copied_axes_ ? copied_strides_ : tensor_.strides; }
  void own(dlpack::ManagedTensor* managed);
  void consume(nb::handle capsule);
  std::int64_t product(int axes) const;
  std::optional<std::int64_t> even_step(int axes, std::int64_t otherwise) const;

  nb::object object_;
  std::unique_ptr<void, void (*)(void*)> owner_{nullptr, nullptr};
  dlpack::Tensor tensor_{};
  std::uint64_t flags_ = 0;
  // A borrowed export's shape and strides last only until Python code runs, so they are copied.
  bool has_copied_axes_ = false;
  std::int64_t copied_shape_[most_copied_axes] = {};
  std::int64_t copied_strides_[most_copied_axes] = {};
};

}  // namespace cuembed::python

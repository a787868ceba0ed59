#include "runtime/array.hpp"

#include <algorithm>

namespace cuembed::python {
namespace {

template <class Managed>
void call_deleter(void* pointer) {
  auto* managed = static_cast<Managed*>(pointer);
  if (managed->deleter != nullptr) managed->deleter(managed);
}

nb::object request_capsule(nb::handle object, std::optional<std::intptr_t> stream) {
  const nb::object method = object.attr("__dlpack__");
  const nb::object consumer = stream ? nb::object(nb::int_(*stream)) : nb::object(nb::none());
  try {
    const nb::tuple version = nb::make_tuple(dlpack::major_version, dlpack::minor_version);
    return method(nb::arg("stream") = consumer, nb::arg("max_version") = version);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
  }
  // Producers from before DLPack 1.0 do not know max_version.
  return stream ? method(nb::arg("stream") = consumer) : method();
}

/// The capsule's pointer, if it has that name. The caller then owns it.
template <class Managed>
Managed* take_from(nb::handle capsule, const char* name, const char* used_name) {
  if (PyCapsule_IsValid(capsule.ptr(), name) == 0) return nullptr;
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), name));
  PyCapsule_SetName(capsule.ptr(), used_name);
  return managed;
}

}  // namespace

std::string to_text(const Shape& shape) {
  std::string text;
  for (const std::int64_t extent : shape) {
    text += (text.empty() ? "" : ", ") + std::to_string(extent);
  }
  return "(" + text + (shape.size() == 1 ? ",)" : ")");
}

nb::tuple to_tuple(const Shape& shape) {
  return tuple_of(shape, [](std::int64_t extent) { return nb::int_(extent); });
}

const char* name_of(DType dtype) {
  constexpr const char* names[] = {"float32", "float16", "bfloat16", "float64"};
  return names[static_cast<int>(dtype)];
}

const dlpack::ExchangeApi* exchange_api(nb::handle capsule) {
  constexpr const char* name = "dlpack_exchange_api";
  if (PyCapsule_IsValid(capsule.ptr(), name) == 0) return nullptr;
  const auto* api = static_cast<dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), name));
  while (api != nullptr && api->version.major != dlpack::major_version) api = api->older;
  return api;
}

dlpack::Device device_of(nb::handle object, const dlpack::ExchangeApi* api) {
  if (const std::optional<Array> seen = Array::peek(object, api)) return seen->device();
  const nb::object pair = object.attr("__dlpack_device__")();
  const auto number = [&](int i) { return nb::cast<std::int32_t>(nb::int_(nb::object(pair[i]))); };
  return {number(0), number(1)};
}

Array::Array(nb::handle object, const dlpack::ExchangeApi* api, std::optional<std::intptr_t> stream)
    : object_(nb::borrow(object)) {
  if (api != nullptr) {
    dlpack::ManagedTensor* managed = nullptr;
    if (api->export_managed(object.ptr(), &managed) != 0) throw nb::python_error();
    own(managed);
  } else {
    consume(request_capsule(object, stream));
  }
}

std::optional<Array> Array::peek(nb::handle object, const dlpack::ExchangeApi* api) {
  if (api == nullptr || api->export_borrowed == nullptr) return {};
  Array array;
  if (api->export_borrowed(object.ptr(), &array.tensor_) != 0) throw nb::python_error();
  return array;
}

Array Array::of_plain(nb::handle object, const dlpack::ExchangeApi& api) {
  Array array;
  dlpack::Tensor& tensor = array.tensor_;
  if (api.export_borrowed(object.ptr(), &tensor) != 0) throw nb::python_error();
  if (tensor.ndim > most_copied_axes) return {object, &api, {}};
  array.object_ = nb::borrow(object);
  array.has_copied_axes_ = true;
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    array.copied_shape_[axis] = tensor.shape[axis];
    if (tensor.strides != nullptr) array.copied_strides_[axis] = tensor.strides[axis];
  }
  return array;
}

void Array::consume(nb::handle capsule) {
  if (auto* managed = take_from<dlpack::ManagedTensor>(capsule, "dltensor_versioned",
                                                       "used_dltensor_versioned")) {
    return own(managed);
  }
  if (auto* legacy = take_from<dlpack::LegacyManagedTensor>(capsule, "dltensor", "used_dltensor")) {
    owner_ = {legacy, call_deleter<dlpack::LegacyManagedTensor>};
    tensor_ = legacy->tensor;
    return;
  }
  PyErr_SetString(PyExc_BufferError, "its __dlpack__ did not return an unused DLPack capsule");
  throw nb::python_error();
}

void Array::own(dlpack::ManagedTensor* managed) {
  owner_ = {managed, call_deleter<dlpack::ManagedTensor>};
  if (const std::uint32_t major = managed->version.major; major != dlpack::major_version) {
    owner_.reset();
    PyErr_Format(PyExc_BufferError, "it came as DLPack %u, expected version 1", major);
    throw nb::python_error();
  }
  tensor_ = managed->tensor;
  flags_ = managed->flags;
}

void Array::restore_bfloat16(nb::handle original) {
  object_ = nb::borrow(original);
  tensor_.dtype.code = dlpack::bfloat;
}

bool Array::has_shape(const Shape& shape) const {
  return std::equal(shape.begin(), shape.end(), extents(), extents() + ndim());
}

std::int64_t Array::product(int axes) const {
  std::int64_t result = 1;
  for (int axis = 0; axis < axes; ++axis) result *= extent(axis);
  return result;
}

std::string Array::type_name() const {
  const auto [code, bits, lanes] = tensor_.dtype;
  if (lanes != 1) return "a vector type";
  switch (code) {
    case dlpack::signed_integer:
      return "int" + std::to_string(bits);
    case dlpack::unsigned_integer:
      return "uint" + std::to_string(bits);
    case dlpack::bfloat:
      return "bfloat" + std::to_string(bits);
    case dlpack::complex:
      return "complex" + std::to_string(bits);
    case dlpack::boolean:
      return "bool";
    default:
      return holds_floats() ? "float" + std::to_string(bits)
                            : "DLPack type " + std::to_string(code);
  }
}

bool Array::holds_integers() const {
  return tensor_.dtype.code <= dlpack::unsigned_integer && tensor_.dtype.lanes == 1;
}

bool Array::holds_floats() const {
  const auto [code, bits, lanes] = tensor_.dtype;
  const bool is_float8 = code >= dlpack::first_float8 && code <= dlpack::last_float8;
  return lanes == 1 && (code == dlpack::ieee_float || code == dlpack::bfloat || is_float8);
}

bool Array::holds_bytes() const {
  const auto [code, bits, lanes] = tensor_.dtype;
  return code == dlpack::unsigned_integer && lanes == 1 && bits == 8;
}

bool Array::has_index_type() const {
  const auto [code, bits, lanes] = tensor_.dtype;
  return code == dlpack::signed_integer && lanes == 1 && (bits == 32 || bits == 64);
}

std::optional<DType> Array::float_type() const {
  const auto [code, bits, lanes] = tensor_.dtype;
  if (lanes != 1) return {};
  if (code == dlpack::bfloat && bits == 16) return DType::bfloat16;
  if (code != dlpack::ieee_float) return {};
  if (bits == 16) return DType::float16;
  if (bits == 32) return DType::float32;
  if (bits == 64) return DType::float64;
  return {};
}

bool Array::is_aligned() const {
  return reinterpret_cast<std::uintptr_t>(data()) % (tensor_.dtype.bits / 8) == 0;
}

/// The one stride that walks the first `axes` axes in order, if there is one.
std::optional<std::int64_t> Array::even_step(int axes, std::int64_t otherwise) const {
  if (tensor_.strides == nullptr || size() == 0) return otherwise;
  std::int64_t step = otherwise;
  std::int64_t walked = 1;
  for (int axis = axes - 1; axis >= 0; --axis) {
    if (extent(axis) == 1) continue;
    if (walked == 1) step = steps()[axis];
    if (steps()[axis] != step * walked) return {};
    walked *= extent(axis);
  }
  return step;
}

bool Array::is_contiguous() const { return even_step(ndim(), 1) == 1; }

std::optional<std::int64_t> Array::row_stride() const {
  if (ndim() == 0) return 1;
  const int last = ndim() - 1;
  const bool has_steps = tensor_.strides != nullptr && extent(last) > 1 && size() > 0;
  if (has_steps && steps()[last] != 1) return {};
  return even_step(last, extent(last));
}

Shape Array::strides() const {
  return tensor_.strides != nullptr ? Shape(steps(), steps() + ndim()) : Shape();
}

bool Array::is_same_view(const Array& earlier, const OutMatrix& known) const {
  if (ndim() != 2 || float_type() != earlier.float_type()) return false;
  if (holds_bytes() != earlier.holds_bytes()) return false;
  return extent(0) == known.rows && extent(1) == known.width &&
         (known.rows == 0 || (data() == known.data && row_stride() == known.stride));
}

Buffer Array::bytes() const {
  return {data(), static_cast<std::size_t>(size()) * (tensor_.dtype.bits / 8)};
}

OutMatrix Array::matrix() const {
  return {data(), floats().dtype, rows(), extent(ndim() - 1), row_stride().value_or(0)};
}

OutFloats Array::floats() const { return {data(), float_type().value_or(DType::float32)}; }

OutIntegers Array::integers() const {
  if (tensor_.dtype.bits == 64) return static_cast<std::int64_t*>(data());
  return static_cast<std::int32_t*>(data());
}

InFloats Array::input_floats() const { return {data(), floats().dtype}; }

InIntegers Array::input_integers() const {
  if (tensor_.dtype.bits == 64) return static_cast<const std::int64_t*>(data());
  return static_cast<const std::int32_t*>(data());
}

}  // namespace cuembed::python

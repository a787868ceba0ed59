// Loops over many Python objects, for what cuembed.torch must check of every table in every step.
// Each takes a few nanoseconds an object, where a loop in Python takes a hundred.
//
// They keep nothing: what they compare with is held by Python, where the garbage collector sees it.
#include <array>
#include <vector>

#include "cuembed/detail/cpu/simd/prefetch.hpp"
#include "ops/operations.hpp"
#include "runtime/framework.hpp"

namespace cuembed::python {
namespace {

Py_ssize_t size_of(const nb::tuple& tuple) { return PyTuple_Size(tuple.ptr()); }
PyObject* item(const nb::tuple& tuple, Py_ssize_t i) { return PyTuple_GetItem(tuple.ptr(), i); }

/// Call this before using item i. Autograd's threads often leave a step on a core with cold caches,
/// and a sweep would then wait for each object in turn.
void prefetch_ahead(const nb::tuple& objects, Py_ssize_t i, Py_ssize_t count) {
  constexpr Py_ssize_t distance = 8;
  if (i + distance < count) detail::cpu::prefetch_line(item(objects, i + distance));
}

template <class Function>
Function slot_of(nb::handle descriptor, int slot) {
  void* const function = PyType_GetSlot(Py_TYPE(descriptor.ptr()), slot);
  if (function == nullptr) throw nb::type_error("expected the descriptor of an attribute");
  return reinterpret_cast<Function>(function);
}

/// Whether each object's attribute is, by identity, the corresponding one of `values`. A descriptor
/// such as `Tensor.grad` names the attribute, which spares looking it up in each object's class.
bool attributes_are(const nb::tuple& objects, nb::handle descriptor, const nb::tuple& values) {
  const auto get = slot_of<descrgetfunc>(descriptor, Py_tp_descr_get);
  const Py_ssize_t count = size_of(objects);
  if (count != size_of(values)) return false;
  for (Py_ssize_t i = 0; i < count; ++i) {
    prefetch_ahead(objects, i, count);
    const nb::object value = nb::steal(get(descriptor.ptr(), item(objects, i), nullptr));
    if (!value.is_valid()) throw nb::python_error();
    if (value.ptr() != item(values, i)) return false;
  }
  return true;
}

void set_attributes(const nb::tuple& objects, nb::handle descriptor, const nb::tuple& values) {
  const auto set = slot_of<descrsetfunc>(descriptor, Py_tp_descr_set);
  const Py_ssize_t count = size_of(objects);
  if (count != size_of(values)) throw nb::value_error("expected a value for each object");
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (set(descriptor.ptr(), item(objects, i), item(values, i)) != 0) throw nb::python_error();
  }
}

/// Bytes that change with any key or value of the dicts, or any item of the lists. They go by the
/// objects' addresses, so the caller must keep those objects alive while it compares them.
nb::bytes contents_of(const nb::tuple& containers) {
  std::vector<PyObject*> all;
  for (Py_ssize_t i = 0, count = size_of(containers); i < count; ++i) {
    prefetch_ahead(containers, i, count);
    PyObject* const container = item(containers, i);
    if (PyDict_Check(container)) {
      PyObject* key = nullptr;
      PyObject* value = nullptr;
      Py_ssize_t position = 0;
      for (Py_ssize_t left = PyDict_Size(container); left > 0; --left) {
        PyDict_Next(container, &position, &key, &value);
        all.push_back(key);
        all.push_back(value);
      }
    } else {
      const Py_ssize_t length = PyList_Size(container);
      if (length < 0) throw nb::python_error();
      for (Py_ssize_t j = 0; j < length; ++j) all.push_back(PyList_GetItem(container, j));
    }
    all.push_back(nullptr);
  }
  return nb::bytes(static_cast<const void*>(all.data()), all.size() * sizeof(void*));
}

/// Bytes that change with the address, shape, strides, type or device of any of the matrices. It is
/// None unless all are matrices with a borrowed export.
nb::object layouts_of(nb::handle frameworks, const nb::tuple& arrays) {
  const Py_ssize_t count = size_of(arrays);
  std::vector<std::array<std::int64_t, 6>> layouts(count);
  const PyTypeObject* type = nullptr;
  const dlpack::ExchangeApi* api = nullptr;
  for (Py_ssize_t i = 0; i < count; ++i) {
    prefetch_ahead(arrays, i, count);
    PyObject* const array = item(arrays, i);
    if (Py_TYPE(array) != type) api = Framework::of(frameworks, array).api;
    type = Py_TYPE(array);
    dlpack::Tensor t{};
    if (api == nullptr || api->export_borrowed == nullptr || api->export_borrowed(array, &t) != 0 ||
        t.ndim != 2 || t.strides == nullptr) {
      PyErr_Clear();
      return nb::none();
    }
    const std::int64_t kind = (std::int64_t{t.device.id} << 32) + (t.device.type << 16) +
                              (t.dtype.code << 8) + t.dtype.bits;
    const auto address =
        reinterpret_cast<std::intptr_t>(static_cast<char*>(t.data) + t.byte_offset);
    layouts[i] = {address, t.shape[0], t.shape[1], t.strides[0], t.strides[1], kind};
  }
  return nb::bytes(layouts.data(), layouts.size() * sizeof(layouts[0]));
}

bool references_are(const nb::tuple& objects, Py_ssize_t each) {
  for (Py_ssize_t i = 0, count = size_of(objects); i < count; ++i) {
    if (Py_REFCNT(item(objects, i)) != each) return false;
  }
  return true;
}

/// Reads a tensor's `.grad` as python/cuembed/torch/_grad/hiding.py describes. `kind` is
/// `QueuedGrad`.
nb::object read_grad(nb::handle descriptor, nb::handle kind, nb::handle tensor) {
  // These are never freed, since Python may be gone by then.
  const auto name = [](const char* text) { return nb::handle(PyUnicode_InternFromString(text)); };
  static const nb::handle queue = name("_queue"), shared = name("shared");
  static const nb::handle is_hidden = name("is_hidden"), was_read = name("was_read");
  const auto get = slot_of<descrgetfunc>(descriptor, Py_tp_descr_get);
  nb::object grad = nb::steal(get(descriptor.ptr(), tensor.ptr(), nullptr));
  if (!grad.is_valid()) throw nb::python_error();
  if (!grad.type().is(kind)) return grad;
  const nb::object value = nb::getattr(nb::getattr(grad, queue), shared);
  if (value.is_none()) return grad;
  if (nb::getattr(value, is_hidden).ptr() == Py_True) return nb::none();
  nb::setattr(value, was_read, Py_True);
  return grad;
}

}  // namespace

void bind_sweeps(nb::module_& module) {
  define(module, "attributes_are", attributes_are);
  define(module, "set_attributes", set_attributes);
  define(module, "contents_of", contents_of);
  define(module, "layouts_of", layouts_of);
  define(module, "references_are", references_are);
  define(module, "read_grad", read_grad);
}

}  // namespace cuembed::python

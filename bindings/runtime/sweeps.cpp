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

/// Whether `holds(i, object)` for each of the objects, which are asked in order. Autograd's threads
/// often leave a step on a core with cold caches, so each object is prefetched well before that.
template <class Test>
bool all_of(const nb::tuple& objects, const Test& holds) {
  constexpr Py_ssize_t distance = 16;
  constexpr std::int64_t fields_in_use = 40;  // bytes, of a dict or a tensor
  std::array<PyObject*, distance> ahead{};
  for (Py_ssize_t i = -distance, count = size_of(objects); i < count; ++i) {
    PyObject*& object = ahead[(i + distance) % distance];
    if (i >= 0 && !holds(i, object)) return false;
    if (i + distance >= count) continue;
    object = item(objects, i + distance);
    detail::cpu::prefetch(object, 0, fields_in_use);
  }
  return true;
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
  const auto matches = [&](Py_ssize_t i, PyObject* object) {
    const nb::object value = nb::steal(get(descriptor.ptr(), object, nullptr));
    if (!value.is_valid()) throw nb::python_error();
    return value.ptr() == item(values, i);
  };
  return size_of(objects) == size_of(values) && all_of(objects, matches);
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
  // Most are dicts of one or two items.
  all.reserve(5 * containers.size());
  all_of(containers, [&](Py_ssize_t /*i*/, PyObject* container) {
    if (PyDict_CheckExact(container) || PyDict_Check(container)) {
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
    return true;
  });
  return nb::bytes(static_cast<const void*>(all.data()), all.size() * sizeof(void*));
}

/// A quicker test than `contents_of` for dicts that are to stay empty.
bool are_empty(const nb::tuple& dicts) {
  return all_of(dicts, [](Py_ssize_t /*i*/, PyObject* dict) {
    const int has_items = PyObject_IsTrue(dict);
    if (has_items < 0) throw nb::python_error();
    return has_items == 0;
  });
}

/// Bytes that change with the address, shape, strides, type or device of any of the matrices. It is
/// None unless all are matrices with a borrowed export.
nb::object layouts_of(nb::handle frameworks, const nb::tuple& arrays) {
  const Py_ssize_t count = size_of(arrays);
  std::vector<std::array<std::int64_t, 6>> layouts(count);
  const PyTypeObject* type = nullptr;
  const dlpack::ExchangeApi* api = nullptr;
  const auto describe = [&](Py_ssize_t i, PyObject* array) {
    if (Py_TYPE(array) != type) api = Framework::of(frameworks, array).api;
    type = Py_TYPE(array);
    dlpack::Tensor t{};
    if (api == nullptr || api->export_borrowed == nullptr || api->export_borrowed(array, &t) != 0 ||
        t.ndim != 2 || t.strides == nullptr) {
      PyErr_Clear();
      return false;
    }
    const std::int64_t kind = (std::int64_t{t.device.id} << 32) + (t.device.type << 16) +
                              (t.dtype.code << 8) + t.dtype.bits;
    const auto address =
        reinterpret_cast<std::intptr_t>(static_cast<char*>(t.data) + t.byte_offset);
    layouts[i] = {address, t.shape[0], t.shape[1], t.strides[0], t.strides[1], kind};
    return true;
  };
  if (!all_of(arrays, describe)) return nb::none();
  return nb::bytes(layouts.data(), layouts.size() * sizeof(layouts[0]));
}

bool references_are(const nb::tuple& objects, Py_ssize_t each) {
  for (Py_ssize_t i = 0, count = size_of(objects); i < count; ++i) {
    if (Py_REFCNT(item(objects, i)) != each) return false;
  }
  return true;
}

}  // namespace

void bind_sweeps(nb::module_& module) {
  define(module, "attributes_are", attributes_are);
  define(module, "set_attributes", set_attributes);
  define(module, "contents_of", contents_of);
  define(module, "are_empty", are_empty);
  define(module, "layouts_of", layouts_of);
  define(module, "references_are", references_are);
}

}  // namespace cuembed::python

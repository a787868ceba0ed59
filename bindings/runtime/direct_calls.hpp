// A framework's built-in functions, with which a call on plain arrays runs no Python code. The
// class of that name in python/cuembed/_frameworks/base.py describes them.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "gpu/gpu.hpp"
#include "runtime/array.hpp"

namespace cuembed::python {

class DirectCalls {
 public:
  explicit DirectCalls(nb::handle described)
      : empty_on_cpu_(described.attr("empty_on_cpu")),
        empty_on_gpu_(described.attr("empty_on_gpu")),
        current_gpu_(described.attr("current_gpu")),
        dtypes_(described.attr("dtypes")),
        is_tracked_(described.attr("is_tracked")),
        is_tracking_(described.attr("is_tracking")),
        is_lazy_(described.attr("is_lazy")) {}

  /// A tracked array that is kept needs an alias, which goes on holding its memory whatever is done
  /// to the array itself.
  bool needs_preparing(const Array& array, bool is_kept) const {
    const auto holds = [&](nb::handle test) { return test(array.object()).ptr() != Py_False; };
    const bool is_tracked = !array.holds_integers() && holds(is_tracked_);
    return (is_tracked && (is_kept || is_tracking_().ptr() != Py_False)) || holds(is_lazy_);
  }

  /// A new array, or an invalid object if the adapter has to make it.
  nb::object empty(const Shape& shape, const char* element, DeviceId device) const {
    const auto dtype = nb::borrow(PyDict_GetItem(dtypes_.ptr(), key_for(element).ptr()));
    if (!dtype.is_valid()) return {};
    // PyTorch can take another device for the current one than CUDA does.
    const bool has_choice = device.on_gpu() && gpu::device_count() > 1;
    if (has_choice && nb::cast<int>(current_gpu_()) != device.gpu) return {};
    const auto count = static_cast<Py_ssize_t>(shape.size());
    const nb::object strides = nb::steal(PyTuple_New(count));
    if (!strides.is_valid()) throw nb::python_error();
    std::int64_t stride = 1;
    for (Py_ssize_t axis = count - 1; axis >= 0; --axis) {
      PyTuple_SetItem(strides.ptr(), axis, nb::int_(stride).release().ptr());
      const std::int64_t extent = std::max<std::int64_t>(shape[axis], 1);
      if (axis == 0) break;
      if (stride > INT64_MAX / extent) return {};
      stride *= extent;
    }
    return (device.on_gpu() ? empty_on_gpu_ : empty_on_cpu_)(to_tuple(shape), strides, dtype);
  }

 private:
  /// Making a string for each allocation would cost a fifth of it.
  nb::handle key_for(const char* element) const {
    for (const auto& [name, key] : keys_) {
      if (name == element) return key;
    }
    return keys_.emplace_back(element, nb::str(element)).second;
  }

  mutable std::vector<std::pair<std::string, nb::str>> keys_;
  nb::object empty_on_cpu_;
  nb::object empty_on_gpu_;
  nb::object current_gpu_;
  nb::object dtypes_;
  nb::object is_tracked_;
  nb::object is_tracking_;
  nb::object is_lazy_;
};

}  // namespace cuembed::python

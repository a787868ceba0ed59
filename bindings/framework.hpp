// The bridge to python/cuembed/_frameworks, which knows how each array library allocates and
// converts.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

#include "array.hpp"
#include "gpu.hpp"

namespace cuembed::python {

inline std::uintptr_t to_number(gpu::Stream stream) {
  return reinterpret_cast<std::uintptr_t>(stream);
}

/// Both 0 and 1 name the legacy default stream.
inline gpu::Stream to_stream(std::uintptr_t number) {
  return reinterpret_cast<gpu::Stream>(number == 1 ? 0 : number);  // NOLINT(*-int-to-ptr)
}

/// What is known of an object's type. It is false for lists and all else without `__dlpack__`.
struct Framework {
  nb::object adapter;
  const dlpack::ExchangeApi* api = nullptr;

  /// `frameworks` maps a type to its adapter and its exchange capsule, each of which may be None.
  static Framework of(nb::handle frameworks, nb::handle object) {
    const auto entry = nb::borrow<nb::tuple>(nb::object(frameworks[object.type()]));
    return {entry[0], exchange_api(entry[1])};
  }

  explicit operator bool() const { return adapter.is_valid() && !adapter.is_none(); }

  /// Without one, nothing keeps the framework from reusing memory, so a call must wait.
  bool has_current_stream() const { return nb::cast<bool>(adapter.attr("has_current_stream")); }

  /// Otherwise it hands out what was freed during a capture, though each replay still writes there.
  bool reserves_graph_memory() const {
    return nb::cast<bool>(adapter.attr("reserves_graph_memory"));
  }

  bool is_mutable() const { return nb::cast<bool>(adapter.attr("is_mutable")); }

  /// Whether an array can be given other memory while it is exported.
  bool swaps_memory() const { return nb::cast<bool>(adapter.attr("swaps_memory")); }

  gpu::Stream current_stream(int device) const {
    if (api == nullptr) {
      return to_stream(nb::cast<std::uintptr_t>(adapter.attr("current_stream")(device)));
    }
    void* stream = nullptr;
    if (api->current_work_stream(dlpack::cuda, device, &stream) != 0) throw nb::python_error();
    return to_stream(reinterpret_cast<std::uintptr_t>(stream));
  }
};

/// Python's `with` statement.
class Entered {
 public:
  explicit Entered(nb::object manager) : manager_(std::move(manager)) {
    manager_.attr("__enter__")();
  }
  ~Entered() {
    try {
      manager_.attr("__exit__")(nb::none(), nb::none(), nb::none());
    } catch (nb::python_error& error) {
      error.discard_as_unraisable(manager_);
    }
  }
  Entered(const Entered&) = delete;
  Entered& operator=(const Entered&) = delete;

 private:
  nb::object manager_;
};

}  // namespace cuembed::python

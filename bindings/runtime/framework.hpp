// The bridge to python/cuembed/_frameworks, which knows how each array library allocates and
// converts.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <string>
#include <unordered_map>

#include "gpu/gpu.hpp"
#include "runtime/array.hpp"
#include "runtime/direct_calls.hpp"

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
  // The three objects below are never freed.
  nb::handle adapter;
  const dlpack::ExchangeApi* api = nullptr;
  /// Null unless the framework has direct calls for this type, and `api` has a borrowed export.
  const DirectCalls* direct = nullptr;
  /// Without a current stream the framework may reuse memory at once, so a call must wait.
  bool has_current_stream = false;
  /// If false, the allocator reuses memory freed during a capture, which replays still write.
  bool reserves_graph_memory = false;
  bool is_mutable = false;
  /// Whether an array can be given other memory while it is exported.
  bool swaps_memory = false;

  /// `frameworks` maps a type to its adapter and its exchange capsule, each of which may be None.
  /// It is asked once for each type.
  static const Framework& of(nb::handle frameworks, nb::handle object) {
    // Never destroyed, and it keeps its types alive: another could take the address of one.
    static auto* known = new std::unordered_map<PyObject*, Framework>;
    // A call asks several times, nearly always for one type. The GIL guards this.
    static const std::pair<PyObject* const, Framework>* last = nullptr;
    const nb::handle type = object.type();
    if (last != nullptr && last->first == type.ptr()) return last->second;
    if (const auto found = known->find(type.ptr()); found != known->end()) {
      last = &*found;
      return found->second;
    }
    const Framework described = describe(type, nb::tuple(nb::object(frameworks[type])));
    return known->emplace(type.inc_ref().ptr(), described).first->second;
  }

  explicit operator bool() const { return adapter.is_valid(); }

  /// Only the frameworks of immutable arrays have a name, for error messages.
  std::string name() const { return nb::str(adapter.attr("name")).c_str(); }

  gpu::Stream current_stream(int device) const {
    if (api == nullptr) {
      return to_stream(nb::cast<std::uintptr_t>(adapter.attr("current_stream")(device)));
    }
    void* stream = nullptr;
    if (api->current_work_stream(dlpack::cuda, device, &stream) != 0) throw nb::python_error();
    return to_stream(reinterpret_cast<std::uintptr_t>(stream));
  }

 private:
  static Framework describe(nb::handle type, const nb::tuple& entry) {
    Framework framework;
    if (entry[0].is_none()) return framework;
    const auto flag = [&](const char* name) { return nb::cast<bool>(entry[0].attr(name)); };
    framework.adapter = nb::object(entry[0]).release();
    framework.api = exchange_api(entry[1]);
    if (framework.api != nullptr && framework.api->export_borrowed != nullptr) {
      const nb::object direct = framework.adapter.attr("direct_calls")(type);
      if (!direct.is_none()) framework.direct = new DirectCalls(direct);
    }
    framework.has_current_stream = flag("has_current_stream");
    framework.reserves_graph_memory = flag("reserves_graph_memory");
    framework.is_mutable = flag("is_mutable");
    framework.swaps_memory = flag("swaps_memory");
    return framework;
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

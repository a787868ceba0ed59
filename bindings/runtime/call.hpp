// One call from Python: its device, its stream, and the framework that its results come in.
#pragma once

#include <nanobind/nanobind.h>

#include <initializer_list>
#include <optional>
#include <vector>

#include "gpu/gpu.hpp"
#include "runtime/array.hpp"
#include "runtime/framework.hpp"

namespace cuembed::python {

struct Argument {
  nb::handle object;
  const char* name;

  bool is_given() const { return !object.is_none(); }
};

/// The `Cpu::threads` of every call.
int& cpu_threads();

class Call {
 public:
  /// The first array among `candidates` leads: it sets the framework and the device. If there is
  /// none, NumPy does. `stream` is None or a handle.
  Call(const char* operation, nb::handle frameworks, std::initializer_list<Argument> candidates,
       nb::handle stream);

  /// Throws `ValueError` unless `holds`.
  template <class... Parts>
  void require(bool holds, const Parts&... parts) const {
    if (!holds) fail(PyExc_ValueError, parts...);
  }

  template <class... Parts>
  [[noreturn]] void fail(PyObject* type, const Parts&... parts) const {
    raise(type, detail::join_text(parts...));
  }

  /// Runs `action`, which calls into Python, and puts the argument's name before its complaints.
  template <class Action>
  decltype(auto) on_behalf_of(const char* name, const Action& action) const {
    try {
      return action();
    } catch (const nb::python_error& error) {
      rename(name, error);
      throw;
    }
  }

  Place place() const { return place_; }
  gpu::Stream stream() const { return stream_; }
  bool is_capturing() const { return is_capturing_; }
  void refuse_under_capture(const char* subject, const char* reason) const;

  const Framework& framework_of(Argument argument) const;

  /// Imports an array of `framework`, which must be on the call's device, and orders the call after
  /// that framework's pending work. If it cannot be exported as it is, the result is false with
  /// `may_convert`, and otherwise an error.
  Array import(Argument argument, const Framework& framework, bool may_convert = false) {
    return import(argument, framework, may_convert ? Origin::convertible : Origin::given);
  }

  /// Imports a contiguous copy, as int64 or in a float type that the library has. Lists go to the
  /// call's device.
  Array convert(Argument argument, const Framework& framework, bool integers);

  /// A copy of an imported array in another float type, by the array's own framework.
  nb::object cast(const char* name, const Array& array, DType dtype) const;

  /// A new, uninitialised array. `element` is a type's name, or "index" for the framework's own.
  Array allocate(const Shape& shape, const char* element);
  Array allocate_bytes(std::size_t bytes);

  /// Orders the call after, and before, the work of the framework that holds one of its arrays.
  void involve(const char* name, const Framework& framework);

  /// Whether the call is on another stream than the one its framework's arrays belong to.
  bool is_on_side_stream() const { return framework_on_stream_.has_value(); }
  /// Holds an array of another stream, whose allocator would reuse it without waiting for this one.
  void keep_until_done(const Array& array);
  /// The same for any object. Under capture it is held for as long as the graph lives.
  void hold(nb::handle object) { kept_.push_back(nb::borrow(object)); }

  /// Runs `operation(device)` without the GIL. `scratch_bytes()` is asked only on a GPU.
  template <class Scratch, class Operation>
  void run(const Scratch& scratch_bytes, const Operation& operation) {
    if constexpr (gpu::is_built) {
      if (place_.on_gpu()) {
        const std::size_t bytes = scratch_bytes();
        const Array scratch = bytes > 0 ? allocate_bytes(bytes) : Array();
        launch(operation, Cuda{stream_, scratch.bytes(), gpu::error_record(place_.gpu, stream_)});
        return finish();
      }
    }
    launch(operation, Cpu{cpu_threads()});
  }

  /// Ends GPU work that did not go through `run`.
  void finish();
  /// On a GPU, waits for the call's stream.
  void wait() const;

  /// Reads from the call's device. On a GPU it waits, and throws a fault that came meanwhile.
  void read(void* host, const void* source, std::size_t bytes) const;

 private:
  enum class Origin : std::uint8_t { given, convertible, allocated };

  template <class Operation, class Device>
  static void launch(const Operation& operation, const Device& device) {
    const nb::gil_scoped_release released;
    operation(device);
  }

  [[noreturn]] void raise(PyObject* type, const std::string& message) const;
  void rename(const char* name, const nb::python_error& error) const;
  Place to_place(const char* name, dlpack::Device device) const;
  Place locate(Argument argument, const Framework& framework);
  void select_stream(nb::handle stream);
  Array export_from(Argument argument, const Framework& framework, Origin origin);
  Array import(Argument argument, const Framework& framework, Origin origin);
  Array import_made(const nb::object& array, const char* name, Origin origin);

  const char* operation_;
  nb::handle frameworks_;
  Argument leader_;
  nb::object default_leader_;
  /// A plain leader, from when its device was read until its import.
  Array seen_leader_;
  Framework framework_;
  Place place_;
  gpu::Stream stream_ = nullptr;
  bool is_capturing_ = false;
  bool leads_with_stream_ = false;
  bool must_wait_ = false;
  /// The current streams of other frameworks whose arrays take part.
  std::vector<gpu::Stream> guest_streams_;
  std::vector<nb::object> kept_;
  std::optional<gpu::DeviceGuard> guard_;
  std::optional<Entered> framework_on_stream_;
};

/// `Call::run`, with what `source.visit` gives as the last argument of both functions.
template <class Source, class Scratch, class Operation>
void run_on_table(Call& call, const Source& source, const Scratch& scratch_bytes,
                  const Operation& operation) {
  call.run([&] { return source.visit(scratch_bytes); },
           [&](const auto& device) {
             source.visit([&](const auto& typed) { operation(device, typed); });
           });
}

}  // namespace cuembed::python

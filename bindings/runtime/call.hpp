// One call from Python: its device, its stream, and the framework that its results come in.
#pragma once

#include <nanobind/nanobind.h>

#include <initializer_list>
#include <memory>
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
  /// The first array among `candidates` is the call's primary array: it sets the framework and the
  /// device. If there is none, a NumPy array does. `stream` is None or a handle.
  Call(const char* operation, nb::handle frameworks, std::initializer_list<Argument> candidates,
       nb::handle stream);

  /// Throws `ValueError` unless `holds`.
  template <class... Pieces>
  void require(bool holds, const Pieces&... pieces) const {
    if (!holds) fail(PyExc_ValueError, pieces...);
  }

  /// The same for a condition on an array's shape. `expected` describes the shapes that meet it.
  template <class... Pieces>
  void require_shape(bool holds, const char* name, const Array& array,
                     const Pieces&... expected) const {
    if (holds) return;
    fail(PyExc_ValueError, name, " has shape ", to_text(array.shape()), ", expected ", expected...);
  }

  template <class... Pieces>
  [[noreturn]] void fail(PyObject* type, const Pieces&... pieces) const {
    raise(type, detail::join_text(pieces...));
  }

  /// Runs `action`, which calls into Python, and puts the argument's name before its errors.
  template <class Action>
  decltype(auto) on_behalf_of(const char* name, const Action& action) const {
    try {
      return action();
    } catch (const nb::python_error& error) {
      raise_with_name(name, error);
      throw;
    }
  }

  DeviceId device() const { return device_; }
  gpu::Stream stream() const { return stream_; }
  bool is_capturing() const { return is_capturing_; }
  void refuse_under_capture(const char* subject, const char* reason) const;

  /// Says that no imported array outlives the call, which makes some imports cheaper.
  void keep_no_arrays() { may_keep_arrays_ = false; }

  const Framework& framework_of(Argument argument) const;

  enum class Origin : std::uint8_t { given, convertible, allocated };

  /// Imports an array of `framework`, which must be on the call's device, and orders the call after
  /// that framework's pending work. If it cannot be exported as it is, the result is false for a
  /// `convertible` one, and otherwise an error.
  Array import(Argument argument, const Framework& framework, Origin origin = Origin::given);

  /// Imports a contiguous copy, as int64 or in a float type that the library has. Lists go to the
  /// call's device.
  Array convert(Argument argument, const Framework& framework, bool integers);

  /// A copy of an imported array in another float type, by the array's own framework.
  nb::object cast(const char* name, const Array& array, DType dtype) const;

  /// A new, uninitialised array. `element` is a type's name, or "index" for the framework's own.
  Array allocate(const Shape& shape, const char* element);
  Array allocate_bytes(std::size_t bytes);

  /// Orders the call after the pending work of the framework of one of its arrays, and that
  /// framework's later work after the call.
  void order_with(const char* name, const Framework& framework);

  /// Whether the call is on another stream than the one its framework's arrays belong to.
  bool is_on_side_stream() const { return framework_on_stream_.has_value(); }
  /// Holds an array of another stream, whose allocator would reuse it without waiting for this one.
  void keep_until_done(const Array& array);
  /// The same for any object. Under capture it is held for as long as the graph lives.
  void hold(nb::handle object) { kept_.push_back(nb::borrow(object)); }

  /// Keeps a lock or the like until the call is destroyed.
  void own(std::shared_ptr<void> held) { owned_.push_back(std::move(held)); }

  /// Asks the framework of an array to give the device the memory that it only caches.
  void release_cached_memory(nb::handle array) const;
  /// A list or array of raw ids, with those from 2^63 on as the int64 of the same bits.
  nb::object as_signed(Argument ids) const;

  /// Runs `operation(device)` without the GIL. `scratch_bytes()` is asked only on a GPU.
  template <class Scratch, class Operation>
  void run(const Scratch& scratch_bytes, const Operation& operation) {
    if constexpr (gpu::is_built) {
      if (device_.on_gpu()) {
        const std::size_t bytes = scratch_bytes();
        const Array scratch = bytes > 0 ? allocate_bytes(bytes) : Array();
        launch(operation, Cuda{stream_, scratch.bytes(), gpu::error_record(device_.gpu, stream_)});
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
  template <class Operation, class Device>
  static void launch(const Operation& operation, const Device& device) {
    const nb::gil_scoped_release released;
    operation(device);
  }

  [[noreturn]] void raise(PyObject* type, const std::string& message) const;
  void raise_with_name(const char* name, const nb::python_error& error) const;
  DeviceId to_device_id(const char* name, dlpack::Device device) const;
  DeviceId locate(Argument argument, const Framework& framework);
  void select_stream(nb::handle stream);
  Array export_from(Argument argument, const Framework& framework, Origin origin);
  Array import_made(const nb::object& array, const char* name, Origin origin);

  const char* operation_;
  nb::handle frameworks_;
  Argument primary_;
  nb::object default_primary_;
  /// The export that was made to find the primary array's device, kept to spare a second one.
  Array exported_primary_;
  Framework framework_;
  DeviceId device_;
  gpu::Stream stream_ = nullptr;
  bool is_capturing_ = false;
  bool must_wait_ = false;
  bool may_keep_arrays_ = true;
  /// The current streams of other frameworks whose arrays take part.
  std::vector<gpu::Stream> foreign_streams_;
  std::vector<nb::object> kept_;
  std::optional<gpu::DeviceGuard> guard_;
  std::optional<Entered> framework_on_stream_;
  /// Last, so that these go while the device is still current.
  std::vector<std::shared_ptr<void>> owned_;
};

}  // namespace cuembed::python

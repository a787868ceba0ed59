#include "runtime/call.hpp"

#include <cstdlib>
#include <cstring>
#include <string_view>

#include "cuembed/detail/cpu/runtime/huge_pages.hpp"

namespace cuembed::python {
namespace {

bool is_blocking() {
  const char* value = std::getenv("CUEMBED_BLOCKING");  // NOLINT(concurrency-mt-unsafe): the GIL
  return value != nullptr && *value != '\0' && std::string_view(value) != "0";
}

/// Frameworks refuse an export with either of these.
bool is_refusal(const nb::python_error& error) {
  return error.matches(PyExc_BufferError) || error.matches(PyExc_RuntimeError);
}

/// Some frameworks follow the message with a stack trace.
std::string first_line(const nb::python_error& error) {
  const std::string text = nb::str(error.value()).c_str();
  return text.substr(0, text.find('\n'));
}

/// A GPU array whose pending work comes before whatever `stream` is given next. Some producers,
/// TensorFlow among them, refuse every stream, each with an error of its own choice. Nothing says
/// where their work is queued, so the host waits for the whole device.
Array export_in_order(nb::handle object, std::intptr_t stream) {
  try {
    return {object, nullptr, stream};
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
  }
  Array array(object, nullptr, {});
  gpu::wait_for_device();
  return array;
}

}  // namespace

int& cpu_threads() {
  static int threads = 0;
  return threads;
}

Call::Call(const char* operation, nb::handle frameworks, std::initializer_list<Argument> candidates,
           nb::handle stream)
    : operation_(operation), frameworks_(frameworks), primary_(*candidates.begin()) {
  for (const Argument& candidate : candidates) {
    if (!candidate.is_given()) continue;
    framework_ = framework_of(candidate);
    if (!framework_) continue;
    primary_ = candidate;
    break;
  }
  if (!framework_) {
    default_primary_ = frameworks.attr("default_array");
    primary_.object = default_primary_;
    framework_ = framework_of(primary_);
  }
  device_ = locate(primary_, framework_);
  if (!device_.on_gpu()) {
    require(stream.is_none(), "a stream was given, but ", primary_.name, " is on the CPU");
    return;
  }
  guard_.emplace(device_.gpu);
  gpu::warn_of_ptx(device_.gpu);
  select_stream(stream);
  if (is_capturing_) return;
  gpu::release_finished();
  gpu::throw_earlier_fault(device_.gpu, stream_, operation_);
}

void Call::select_stream(nb::handle stream) {
  const gpu::Stream current = framework_.current_stream(device_.gpu);
  stream_ = stream.is_none() ? current : to_stream(nb::cast<std::uintptr_t>(stream));
  if (stream_ != current && framework_.has_current_stream) {
    // A graph cannot depend on work outside it.
    if (!gpu::is_capturing(stream_) || gpu::is_capturing(current)) gpu::order(current, stream_);
    framework_on_stream_.emplace(framework_.adapter.attr("on_stream")(stream, device_.gpu));
  }
  is_capturing_ = gpu::is_capturing(stream_);
  order_with(primary_.name, framework_);
}

void Call::raise(PyObject* type, const std::string& message) const {
  PyErr_Format(type, "%s: %s", operation_, message.c_str());
  throw nb::python_error();
}

void Call::raise_with_name(const char* name, const nb::python_error& error) const {
  const nb::str message(error.value());
  for (PyObject* type : {PyExc_TypeError, PyExc_ValueError}) {
    if (error.matches(type)) fail(type, name, ": ", message.c_str());
  }
  if (error.matches(PyExc_OverflowError)) {
    const bool is_index = std::string_view(name).substr(0, 7) == "indices";
    fail(is_index ? PyExc_IndexError : PyExc_ValueError, name, ": ", message.c_str());
  }
}

void Call::refuse_under_capture(const char* subject, const char* reason) const {
  if (!is_capturing_) return;
  fail(PyExc_RuntimeError, subject, " ", reason,
       "; that is not possible while a CUDA graph is being captured");
}

const Framework& Call::framework_of(Argument argument) const {
  return on_behalf_of(argument.name, [&]() -> const Framework& {
    return Framework::of(frameworks_, argument.object);
  });
}

DeviceId Call::to_device_id(const char* name, dlpack::Device device) const {
  if (device.type == dlpack::cpu || device.type == dlpack::cuda_host) return {};
  require(device.type != dlpack::rocm, name, " is on a ROCm device, expected the CPU or CUDA");
  require(device.type == dlpack::cuda || device.type == dlpack::cuda_managed, name,
          " is on a device of DLPack type ", device.type, ", expected the CPU or CUDA");
  require(gpu::is_built, name, " is on a GPU, but ", gpu::how_to_build);
  return {device.id};
}

DeviceId Call::locate(Argument argument, const Framework& framework) {
  dlpack::Device device{};
  try {
    if (framework.direct != nullptr && argument.object.is(primary_.object)) {
      exported_primary_ = Array::of_plain(argument.object, *framework.api);
      device = exported_primary_.device();
    } else {
      device = device_of(argument.object, framework.api);
    }
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    fail(PyExc_ValueError, argument.name,
         " is not a dense array on the CPU or one CUDA device: ", first_line(error));
  }
  return to_device_id(argument.name, device);
}

void Call::order_with(const char* name, const Framework& framework) {
  if (!device_.on_gpu()) return;
  if (!framework.has_current_stream) {
    refuse_under_capture(name, "is of a framework with no current stream, so the call must wait");
    must_wait_ = true;
    // The exchange API, unlike __dlpack__, leaves the ordering to us.
    if (framework.api != nullptr) gpu::order(framework.current_stream(device_.gpu), stream_);
  } else if (!framework.adapter.is(framework_.adapter)) {
    const gpu::Stream theirs = framework.current_stream(device_.gpu);
    if (theirs == stream_ || gpu::is_capturing(theirs) != is_capturing_) return;
    gpu::order(theirs, stream_);
    foreign_streams_.push_back(theirs);
  }
}

Array Call::export_from(Argument argument, const Framework& framework, Origin origin) {
  if (framework.direct != nullptr) {
    const bool is_exported = exported_primary_ && argument.object.is(primary_.object);
    Array plain = is_exported ? std::move(exported_primary_)
                              : Array::of_plain(argument.object, *framework.api);
    const auto needs_preparing = [&] {
      return framework.direct->needs_preparing(plain, may_keep_arrays_);
    };
    if (origin == Origin::allocated || !on_behalf_of(argument.name, needs_preparing)) return plain;
  }
  const nb::object prepared = on_behalf_of(
      argument.name, [&] { return framework.adapter.attr("prepare")(argument.object); });
  // DLPack's -1 asks for no ordering, which `order_with` has done, and its 1 is the legacy stream.
  std::optional<std::intptr_t> consumer;
  if (device_.on_gpu() && framework.api == nullptr) {
    const auto own = static_cast<std::intptr_t>(stream_ != nullptr ? to_number(stream_) : 1);
    consumer = framework.has_current_stream ? -1 : own;
  }
  if (!nb::isinstance<nb::tuple>(prepared)) {
    if (consumer && !framework.has_current_stream) return export_in_order(prepared, *consumer);
    return {prepared, framework.api, consumer};
  }
  Array array(nb::object(prepared[0]), framework.api, consumer);
  array.restore_bfloat16(argument.object);
  return array;
}

Array Call::import(Argument argument, const Framework& framework, Origin origin) {
  const auto check_device = [&](DeviceId found) {
    if (found != device_) {
      fail(PyExc_ValueError, argument.name, " is on device ", found.text(), ", but ", primary_.name,
           " is on ", device_.text());
    }
  };
  // __dlpack__ takes a stream on some devices and refuses it on others.
  if (framework.api == nullptr && !argument.object.is(primary_.object)) {
    check_device(locate(argument, framework));
  }
  order_with(argument.name, framework);
  Array array;
  try {
    array = export_from(argument, framework, origin);
  } catch (const nb::python_error& error) {
    if (!is_refusal(error)) throw;
    if (origin == Origin::convertible && error.matches(PyExc_BufferError)) return {};
    fail(PyExc_ValueError, argument.name, " cannot be shared without a copy: ", first_line(error));
  }
  if (framework.api != nullptr) check_device(to_device_id(argument.name, array.device()));
  require(array.data() != nullptr || array.size() == 0, argument.name, " has no memory behind it");
  if (is_capturing_ && !framework.reserves_graph_memory) hold(array.object());
  return array;
}

Array Call::import_made(const nb::object& array, const char* name, Origin origin) {
  const Argument made{array, name};
  return import(made, framework_of(made), origin);
}

Array Call::convert(Argument argument, const Framework& framework, bool integers) {
  if (!framework) {
    refuse_under_capture(argument.name, "is not an array, so it needs a copy from the host");
  } else if (!framework.adapter.is(framework_.adapter)) {
    refuse_under_capture(argument.name, "needs a conversion on another framework's stream");
  }
  const nb::object converted = on_behalf_of(argument.name, [&] {
    return framework
               ? framework.adapter.attr("convert")(argument.object, integers, device_.on_gpu())
               : framework_.adapter.attr("from_list")(primary_.object, argument.object, integers,
                                                      device_.on_gpu());
  });
  return import_made(converted, argument.name, Origin::given);
}

nb::object Call::cast(const char* name, const Array& array, DType dtype) const {
  const Framework framework = framework_of({array.object(), name});
  if (!framework.adapter.is(framework_.adapter)) {
    refuse_under_capture(name, "needs a conversion on another framework's stream");
  }
  return on_behalf_of(
      name, [&] { return framework.adapter.attr("astype")(array.object(), name_of(dtype)); });
}

void Call::release_cached_memory(nb::handle array) const {
  if (device_.on_gpu()) framework_of({array, "the table"}).adapter.attr("release_cached_memory")();
}

nb::object Call::as_signed(Argument ids) const {
  return on_behalf_of(ids.name, [&] { return frameworks_.attr("as_signed")(ids.object); });
}

Array Call::allocate(const Shape& shape, const char* element) {
  constexpr const char* name = "the result";
  const auto make = [&] {
    nb::object made;
    if (framework_.direct != nullptr) made = framework_.direct->empty(shape, element, device_);
    if (made.is_valid()) return made;
    return framework_.adapter.attr("empty")(primary_.object, to_tuple(shape), element);
  };
  Array array = import_made(on_behalf_of(name, make), name, Origin::allocated);
  // A framework of immutable arrays may flag even this one as read-only, though no one has seen it.
  const bool is_writable =
      !array.is_read_only() || !framework_of({array.object(), name}).is_mutable;
  require(is_writable && !array.is_copy(), "the framework of ", primary_.name,
          " does not let its new arrays be written");
  if (!device_.on_gpu()) detail::cpu::prefer_huge_pages(array.data(), array.bytes().bytes);
  return array;
}

Array Call::allocate_bytes(std::size_t bytes) {
  return allocate({static_cast<std::int64_t>(bytes)}, "uint8");
}

void Call::wait() const {
  if (device_.on_gpu()) gpu::finish(device_.gpu, stream_);
}

void Call::read(void* host, const void* source, std::size_t bytes) const {
  if (!device_.on_gpu()) {
    std::memcpy(host, source, bytes);
    return;
  }
  gpu::read(host, source, bytes, stream_);
  gpu::throw_earlier_fault(device_.gpu, stream_, operation_);
}

void Call::keep_until_done(const Array& array) {
  if (!is_capturing_) hold(array.object());
}

void Call::finish() {
  if (!kept_.empty()) gpu::keep_until_done(stream_, std::move(kept_));
  for (const gpu::Stream theirs : foreign_streams_) gpu::order(stream_, theirs);
  if (must_wait_ || (!is_capturing_ && is_blocking())) gpu::finish(device_.gpu, stream_);
}

}  // namespace cuembed::python

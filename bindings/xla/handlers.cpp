// The functions that XLA calls, and what Python needs to register them and size their buffers.
#include <nanobind/stl/vector.h>

#include <stdexcept>
#include <string>
#include <vector>

#include "runtime/call.hpp"
#include "xla/calls.hpp"
#include "xla/faults.hpp"

namespace cuembed::python::xla {
namespace {

int claimed_minor_version = 0;

/// XLA refuses a handler that claims a version newer than its own or much older, and then its whole
/// back end fails to start. abi.hpp holds for every minor version, so ours claim the installed one.
void set_ffi_version(int major, int minor) {
  if (major != abi::major_version) {
    throw nb::import_error(detail::join_text("cuembed.jax needs version ", abi::major_version,
                                             ".x of XLA's FFI, but this jaxlib has ", major, ".",
                                             minor, ": upgrade cuembed, or install an older JAX")
                               .c_str());
  }
  claimed_minor_version = minor;
}

/// The answer claims no traits: if XLA replayed the launches from a CUDA graph, no handler would
/// run to raise an earlier lookup's fault.
bool answers_metadata_query(const abi::CallFrame& call) {
  const abi::Extension* extension = call.head.extension;
  if (extension == nullptr || extension->kind != abi::ExtensionKind::metadata) return false;
  abi::Metadata& metadata = *reinterpret_cast<const abi::MetadataQuery*>(extension)->metadata;
  metadata.version = {{sizeof(abi::Version)}, abi::major_version, claimed_minor_version};
  metadata.traits = 0;
  return true;
}

abi::Error* make_error(const abi::CallFrame& call, abi::ErrorCode code, const char* message) {
  abi::CreateErrorArguments arguments{{sizeof(arguments)}, message, code};
  return call.api->create_error(&arguments);
}

template <class Operation, bool on_gpu>
abi::Error* execute(const abi::CallFrame& call) {
  Frame frame(call);
  const Problem problem([&](const char* name) { return frame.integer(name); },
                        frame.integers("tables"), frame.integers("features"));
  const Buffer room = frame.result().bytes();
  const Buffer description{room.data, problem.description_bytes()};
  if constexpr (!on_gpu) {
    Operation::run(Request<Cpu>{{cpu_threads()}, frame, problem, description});
  } else if constexpr (gpu::is_built) {
    abi::GetStreamArguments query{{sizeof(query)}, call.context, nullptr};
    if (abi::Error* error = call.api->get_stream(&query)) return error;
    const auto stream = static_cast<gpu::Stream>(query.stream);
    // Only a lookup raises an earlier fault, since it runs before its program has updated anything.
    if (Operation::is_lookup && defers(frame)) {
      DeferredError::catch_from([&] { throw_earlier_fault(stream, ""); });
    } else if (Operation::is_lookup) {
      throw_earlier_fault(stream,
                          " (this error is an earlier lookup's, on the same GPU; the present "
                          "lookup did not run)");
    }
    const Buffer scratch{static_cast<char*>(room.data) + description.bytes,
                         room.bytes - description.bytes};
    Operation::run(Request<Cuda>{{stream, scratch, fault_record()}, frame, problem, description});
    if (frame.integer("is_blocking") != 0) {
      defers(frame) ? DeferredError::catch_from([&] { finish(stream); }) : finish(stream);
    }
  } else {
    throw std::invalid_argument(gpu::how_to_build);
  }
  return nullptr;
}

template <class Operation, bool on_gpu>
abi::Error* handler(const abi::CallFrame* call) noexcept {
  if (answers_metadata_query(*call)) return nullptr;
  try {
    return execute<Operation, on_gpu>(*call);
  } catch (const std::out_of_range& error) {
    return make_error(*call, abi::ErrorCode::out_of_range, error.what());
  } catch (const std::invalid_argument& error) {
    return make_error(*call, abi::ErrorCode::invalid_argument, error.what());
  } catch (const std::exception& error) {
    return make_error(*call, abi::ErrorCode::internal, error.what());
  }
}

Problem read_problem(const nb::dict& numbers) {
  const auto list = [&](const char* name) {
    return nb::cast<std::vector<std::int64_t>>(numbers[name]);
  };
  return {[&](const char* name) { return nb::cast<std::int64_t>(numbers[name]); }, list("tables"),
          list("features")};
}

/// Adds (CPU handler, CUDA handler, scratch function) under the operation's name.
template <class Operation>
void add(nb::dict& calls) {
  const auto capsule = [](auto* function) {
    void* const address = reinterpret_cast<void*>(function);
    return nb::capsule(address);
  };
  const auto scratch_bytes = [](const nb::dict& numbers, int first_type) {
    const Problem problem = read_problem(numbers);
    return problem.description_bytes() +
           Operation::scratch_bytes(problem, problem.shapes(), static_cast<DType>(first_type));
  };
  calls[Operation::name] =
      nb::make_tuple(capsule(&handler<Operation, false>), capsule(&handler<Operation, true>),
                     nb::cpp_function(scratch_bytes));
}

nb::dict all_calls() {
  nb::dict calls;
  add<Forward<false>>(calls);
  add<Forward<true>>(calls);
  add<Backward>(calls);
  add<WeightsGrad>(calls);
  add<Update>(calls);
  return calls;
}

void synchronize() {
  DeferredError::throw_if_any();
  if constexpr (gpu::is_built) {
    const nb::gil_scoped_release released;
    synchronize_faults();
  }
}

bool uses_gpu() {
  if constexpr (gpu::is_built) return has_fault_records();
  return false;
}

}  // namespace
}  // namespace cuembed::python::xla

void cuembed::python::bind_xla(nb::module_& module) {
  module.def("xla_set_ffi_version", xla::set_ffi_version);
  module.def("xla_calls", xla::all_calls);
  module.def("xla_storage_bytes", [](const nb::dict& numbers) {
    return xla::storage_bytes(xla::read_problem(numbers));
  });
  module.def("xla_uses_gpu", xla::uses_gpu);
  module.def("xla_synchronize", xla::synchronize);
}

// Waiting, threads, and what this build has.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdio>
#include <cstdlib>

#include "cuembed/detail/cpu/runtime/huge_pages.hpp"
#include "cuembed/detail/cpu/runtime/threads.hpp"
#include "ops/operations.hpp"
#include "runtime/call.hpp"

namespace cuembed::python {
namespace {

/// Calls `action()` with the device and the stream of a call on `array` made current.
nb::object run_on_device_of(nb::handle frameworks, const std::string& operation, nb::handle array,
                            nb::handle action, nb::handle stream) {
  const Call call(operation.c_str(), frameworks, {{array, "the gradient"}}, stream);
  return action();
}

/// Python's exit handlers cannot change the status, except by cutting its shutdown short. This one
/// runs when that is over.
void fail_at_exit() {
  std::atexit([] {
    std::fflush(nullptr);
    std::_Exit(EXIT_FAILURE);
  });
}

/// Whether the array is a float matrix with contiguous rows, and not empty. Asking PyTorch for as
/// much, one attribute at a time, would take a twentieth of a small lookup's time.
bool is_usual_table(nb::handle frameworks, nb::handle array) {
  try {
    const std::optional<Array> seen = Array::peek(array, Framework::of(frameworks, array).api);
    return seen && seen->ndim() == 2 && seen->size() > 0 && seen->float_type() &&
           seen->row_stride();
  } catch (const nb::python_error&) {
    // A sparse tensor, or one on the meta device, has no export.
    return false;
  }
}

}  // namespace

void bind_runtime(nb::module_& module) {
  define(module, "run_on_device_of", run_on_device_of);
  define(module, "is_usual_table", is_usual_table);
  module.def("synchronize", [](std::uintptr_t stream) { gpu::synchronize(to_stream(stream)); });
  module.def("synchronize_all", gpu::synchronize_all);
  module.def("wait_for_device", [](int device) {
    const gpu::DeviceGuard guard(device);
    gpu::wait_for_device();
  });
  module.def("devices_in_use", gpu::devices_in_use);
  module.def("is_capturing", [](std::uintptr_t stream) {
    return gpu::is_capturing_on_any_device(to_stream(stream));
  });
  module.def("capture_id",
             [](std::uintptr_t stream) { return gpu::capture_id(to_stream(stream)); });
  module.def("fail_at_exit", fail_at_exit);

  module.def("set_num_threads", [](int threads) { cpu_threads() = threads; });
  module.def("get_num_threads",
             [] { return cpu_threads() > 0 ? cpu_threads() : detail::cpu::default_threads(); });
  module.def("prefer_huge_pages", [](std::uintptr_t address, std::size_t bytes) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    detail::cpu::prefer_huge_pages(reinterpret_cast<void*>(address), bytes);
  });

  module.def("describe_gpus", gpu::describe_devices);
  module.def("ptx_notice_for", gpu::ptx_notice_for);
  module.attr("version") = CUEMBED_VERSION;
  module.attr("cuda_version") = gpu::runtime_version();
  module.attr("cuda_architectures") = CUEMBED_CUDA_ARCHITECTURES;
  module.attr("how_to_build_cuda") = gpu::how_to_build;
}

}  // namespace cuembed::python

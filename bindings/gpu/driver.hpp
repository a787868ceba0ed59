// The few calls of the CUDA driver that the runtime cannot replace: nearly every call of the
// runtime gives a thread that has no context one on device 0, which takes hundreds of megabytes.
#pragma once

#include <dlfcn.h>

#include <type_traits>

#include "cuembed/detail/base/errors.hpp"

struct CUctx_st;
struct CUevent_st;

namespace cuembed::python::gpu {

/// Each function returns 0 if it succeeds.
struct Driver {
  int (*get_context)(CUctx_st** current);
  int (*set_context)(CUctx_st* context);
  /// Fails if the thread has no context.
  int (*get_device)(int* device);
  int (*destroy_event)(CUevent_st* event);
};

/// It is loaded on first use, as the module must import without one.
inline const Driver& driver() {
  static const Driver loaded = [] {
    void* const library = dlopen("libcuda.so.1", RTLD_LAZY);
    if (library == nullptr) throw CudaError("CUDA failed to start: no NVIDIA driver was found");
    const auto find = [&](auto*& function, const char* name) {
      function = reinterpret_cast<std::decay_t<decltype(function)>>(dlsym(library, name));
      if (function == nullptr) throw CudaError(detail::join_text("the CUDA driver lacks ", name));
    };
    Driver found{};
    find(found.get_context, "cuCtxGetCurrent");
    find(found.set_context, "cuCtxSetCurrent");
    find(found.get_device, "cuCtxGetDevice");
    find(found.destroy_event, "cuEventDestroy_v2");
    return found;
  }();
  return loaded;
}

}  // namespace cuembed::python::gpu

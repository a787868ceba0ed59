// Turns the CUDA runtime's status codes into exceptions.
#pragma once

#if defined(__HIPCC__)
#include "cuembed/detail/cuda/runtime/hip.hpp"
#else
#include <cuda_runtime_api.h>
#endif

#include "cuembed/detail/base/errors.hpp"

namespace cuembed::detail::cuda {

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  // The exception carries the error, so the caller's next check must not find it again.
  static_cast<void>(cudaGetLastError());
  throw CudaError(join_text("CUDA failed ", doing, ": ", cudaGetErrorString(status)));
}

/// Lets this thread allocate while a stream is being captured into a graph.
class RelaxedCapture {
 public:
  RelaxedCapture() { check(cudaThreadExchangeStreamCaptureMode(&mode_), "to start"); }
  ~RelaxedCapture() { static_cast<void>(cudaThreadExchangeStreamCaptureMode(&mode_)); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace cuembed::detail::cuda

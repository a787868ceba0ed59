// The CUDA names that the row copy and the group select use, for hipcc. Those two compile for AMD
// GPUs with 64 lanes, but have never run on one. The other kernels need CUDA.
#pragma once

#if defined(__HIPCC__)
#include <hip/hip_runtime.h>

#include <cstddef>
#include <cstdint>

#include "cuembed/detail/base/devices.hpp"

// Neither has a counterpart: version 0 picks the limits of the oldest CUDA.
#if !defined(CUDART_VERSION)
#define CUDART_VERSION 0
#endif
#if !defined(__grid_constant__)
#define __grid_constant__
#endif

namespace cuembed::detail::cuda {

#if defined(__HIP_DEVICE_COMPILE__) && defined(__AMDGCN_WAVEFRONT_SIZE)
static_assert(__AMDGCN_WAVEFRONT_SIZE == 64, "compile with -mwavefrontsize64");
#endif

/// `Cuda::stream` keeps its type, and holds a `hipStream_t`.
using cudaStream_t = CUstream_st*;
using cudaError_t = hipError_t;
using cudaDeviceAttr = hipDeviceAttribute_t;
using cudaStreamCaptureMode = hipStreamCaptureMode;

inline constexpr auto cudaSuccess = hipSuccess;
inline constexpr auto cudaStreamCaptureModeRelaxed = hipStreamCaptureModeRelaxed;
inline constexpr auto cudaDevAttrComputeCapabilityMajor = hipDeviceAttributeComputeCapabilityMajor;
inline constexpr auto cudaDevAttrComputeCapabilityMinor = hipDeviceAttributeComputeCapabilityMinor;
inline constexpr auto cudaDevAttrMultiProcessorCount = hipDeviceAttributeMultiprocessorCount;
inline constexpr auto cudaDevAttrMaxSharedMemoryPerBlockOptin =
    hipDeviceAttributeMaxSharedMemoryPerBlock;

inline constexpr auto& cudaGetLastError = hipGetLastError;
inline constexpr auto& cudaGetErrorString = hipGetErrorString;
inline constexpr auto& cudaGetDevice = hipGetDevice;
inline constexpr auto& cudaDeviceGetAttribute = hipDeviceGetAttribute;
inline constexpr auto& cudaThreadExchangeStreamCaptureMode = hipThreadExchangeStreamCaptureMode;

inline hipStream_t hip_stream(cudaStream_t stream) { return reinterpret_cast<hipStream_t>(stream); }

inline hipError_t cudaMemsetAsync(void* to, int byte, std::size_t bytes, cudaStream_t stream) {
  return hipMemsetAsync(to, byte, bytes, hip_stream(stream));
}

inline hipError_t cudaMemset2DAsync(void* to, std::size_t pitch, int byte, std::size_t row_bytes,
                                    std::size_t rows, cudaStream_t stream) {
  return hipMemset2DAsync(to, pitch, byte, row_bytes, rows, hip_stream(stream));
}

template <class... Parameters, class... Arguments>
hipError_t launch_on_hip(void (*kernel)(Parameters...), std::int64_t blocks, int threads,
                         std::size_t shared_bytes, cudaStream_t stream,
                         const Arguments&... arguments) {
  kernel<<<dim3(blocks), dim3(threads), shared_bytes, hip_stream(stream)>>>(arguments...);
  return hipGetLastError();
}

__device__ inline unsigned __ldcg(const unsigned* address) {
  return __atomic_load_n(address, __ATOMIC_RELAXED);
}

/// A wavefront runs in step, so only its memory accesses need ordering.
__device__ inline void __syncwarp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

}  // namespace cuembed::detail::cuda
#endif

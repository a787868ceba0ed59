// What differs between the compilers. NVRTC has no standard headers, so it is given none.
#pragma once

#if defined(__HIPCC__)
#include <hip/hip_runtime.h>
#endif

#if !defined(__CUDACC_RTC__)
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#endif

#if defined(__CUDACC__) || defined(__HIPCC__)
#define CUEMBED_GPU_COMPILER 1
#define CUEMBED_HD __host__ __device__ __forceinline__
#else
#define CUEMBED_GPU_COMPILER 0
#define CUEMBED_HD inline
#endif

#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define CUEMBED_ON_GPU 1
#define CUEMBED_UNROLL _Pragma("unroll")
#else
#define CUEMBED_ON_GPU 0
#define CUEMBED_UNROLL
#endif

// The compute capability that this pass compiles for, as 900; 0 on the host and on AMD.
#if defined(__CUDA_ARCH__)
#define CUEMBED_SM __CUDA_ARCH__
#else
#define CUEMBED_SM 0
#endif

// nvcc 12.0 knows the fp8 conversions only for sm_90.
#if CUEMBED_SM >= 900 || \
    (CUEMBED_SM >= 890 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201)
#define CUEMBED_FP8_INSTRUCTIONS 1
#else
#define CUEMBED_FP8_INSTRUCTIONS 0
#endif

// Put it before a template that calls its caller's function, which may be host-only or device-only.
#if defined(__NVCC__) && defined(__CUDACC__)
#define CUEMBED_CALLS_EITHER_SIDE _Pragma("nv_exec_check_disable")
#else
#define CUEMBED_CALLS_EITHER_SIDE
#endif

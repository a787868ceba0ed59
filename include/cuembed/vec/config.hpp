#pragma once

#if defined(__CUDACC__)
#define CUEMBED_HD __host__ __device__ __forceinline__
#else
#define CUEMBED_HD inline
#endif

#if defined(__CUDA_ARCH__)
#define CUEMBED_UNROLL _Pragma("unroll")
#else
#define CUEMBED_UNROLL
#endif

// Cached queries of the current device, and of what it allows each kernel.
#pragma once

#if !defined(__HIPCC__)
#include <cuda_runtime.h>
#endif

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <map>
#include <mutex>
#include <tuple>
#include <utility>

#include "cuembed/detail/cuda/runtime/imitation.hpp"
#include "cuembed/detail/cuda/runtime/status.hpp"
#include "cuembed/detail/cuda/tuning/tuning_table.hpp"

namespace cuembed::detail::cuda {

inline int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "to find the current device");
  return device;
}

inline int device_attribute(cudaDeviceAttr attribute, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, device), "to query the device");
  return value;
}

inline int capability_of(int device) {
  return 10 * device_attribute(cudaDevAttrComputeCapabilityMajor, device) +
         device_attribute(cudaDevAttrComputeCapabilityMinor, device);
}

/// A thread remembers its last answer, which keeps the queries out of a call's host time.
inline DeviceTraits device_traits(int device) {
  thread_local int known_device = -1;
  thread_local DeviceTraits known{};
  if (device != known_device) {
    known =
        imitate(std::getenv(imitation_variable),  // NOLINT(concurrency-mt-unsafe)
                {capability_of(device), device_attribute(cudaDevAttrMultiProcessorCount, device),
                 device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device)});
    known_device = device;
  }
  return known;
}

inline Tuning tuning_of(const DeviceTraits& device) {
  return fit_tuning(tuning_for(device.capability), device.multiprocessors);
}

#if !defined(__HIPCC__)
struct KernelTraits {
  /// Whether the kernel may use programmatic dependent launch: the code that this device runs must
  /// have been compiled with the wait in `await_earlier_kernels`.
  bool may_start_early;
  bool may_cooperate;
  int multiprocessors;
  /// The most dynamic shared memory that a launch may ask for.
  std::size_t shared_bytes;
  int cluster_blocks = 1;
};

/// The dynamic shared memory that a kernel gets without opting in: 48 kB, less room for its static
/// arrays.
inline constexpr std::size_t default_shared_bytes = 47 << 10;

/// Callers always pass the kernel's maximum, so that none lowers the limit just before another
/// thread's launch.
inline void allow_shared_bytes(const void* kernel, std::size_t bytes) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             static_cast<int>(bytes)),
        "to reserve shared memory");
}

inline void allow_large_clusters(const void* kernel) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
        "to allow a large cluster");
}

/// The most blocks of a cluster, if each takes a whole multiprocessor.
inline int largest_cluster(const void* kernel, int threads, std::size_t shared_bytes) {
  allow_large_clusters(kernel);
  allow_shared_bytes(kernel, shared_bytes);
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(sort_group_blocks);
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  int blocks = 0;
  check(cudaOccupancyMaxPotentialClusterSize(&blocks, kernel, &config), "to size a cluster");
  return std::clamp(blocks, 1, sort_group_blocks);
}

inline cudaFuncAttributes load_kernel(const void* kernel, int device) {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, kernel);
  if (status == cudaErrorUnsupportedPtxVersion || status == cudaErrorNoKernelImageForDevice) {
    check(status, join_text("to load a kernel, as this build has no machine code for sm_",
                            capability_of(device), " (CUDAARCHS names a build's architectures)")
                      .c_str());
  }
  check(status, "to load a kernel for this GPU");
  return attributes;
}

/// `device` must be the current one. The answer is cached, so `wants_clusters` counts only in the
/// first call for a kernel.
inline KernelTraits traits_of(const void* kernel, int device, bool wants_clusters = false) {
  static std::mutex mutex;
  static std::map<std::pair<const void*, int>, KernelTraits> known;
  const std::pair key{kernel, device};
  const std::lock_guard<std::mutex> lock(mutex);
  if (const auto found = known.find(key); found != known.end()) return found->second;

  const cudaFuncAttributes attributes = load_kernel(kernel, device);
  const DeviceTraits gpu = device_traits(device);
  const bool is_from_hopper_on = std::min(attributes.ptxVersion, gpu.capability) >= 90;
  // Graphs can capture a programmatic dependent launch only from CUDA 12.3 on.
  KernelTraits traits{is_from_hopper_on && CUDART_VERSION >= 12030,
                      device_attribute(cudaDevAttrCooperativeLaunch, device) != 0,
                      gpu.multiprocessors, gpu.shared_bytes - attributes.sharedSizeBytes};
  if (wants_clusters && is_from_hopper_on && CUDART_VERSION >= 12010 &&
      device_attribute(cudaDevAttrClusterLaunch, device) != 0) {
    traits.cluster_blocks =
        largest_cluster(kernel, attributes.maxThreadsPerBlock, traits.shared_bytes);
  }
  return known[key] = traits;
}

/// How many of a kernel's blocks a multiprocessor holds at once. `device` must be the current one.
inline int resident_blocks(const void* kernel, int device, int threads, std::size_t shared_bytes) {
  thread_local std::map<std::tuple<const void*, int, int, std::size_t>, int> known;
  int& blocks = known[{kernel, device, threads, shared_bytes}];
  if (blocks == 0) {
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes),
          "to size a grid");
  }
  return blocks;
}
#endif

}  // namespace cuembed::detail::cuda

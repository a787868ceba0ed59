// What a call carries to its kernels, and the one place that launches them.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <map>
#include <mutex>
#include <utility>

#include "cuembed/core/arena.hpp"
#include "cuembed/core/devices.hpp"
#include "cuembed/cuda/status.hpp"
#include "cuembed/cuda/tuning.hpp"

namespace cuembed::detail::cuda {

/// Publishes the first fault that any thread meets. Without a record it does nothing.
struct Reporter {
  ErrorRecord record;
  Operation operation;

  __device__ void operator()(const Fault& fault) const {
    if (fault.kind == FaultKind::none || record.claim == nullptr) return;
    if (__ldcg(record.claim) != 0 || atomicExch(record.claim, 1U) != 0) return;
    record.published->fault = fault;
    record.published->operation = operation;
    __threadfence_system();
    *static_cast<volatile std::uint32_t*>(&record.published->ready) = 1;
  }
};

class CudaContext {
 public:
  static constexpr bool on_gpu = true;

  CudaContext(const Cuda& device, Operation operation)
      : CudaContext(device.stream, device.scratch, {device.errors, operation}) {
    require(device.errors.claim != nullptr && device.errors.published != nullptr, operation,
            "Cuda::errors is empty: pass a cuembed::CudaErrors");
  }

  CudaContext(cudaStream_t queue, Buffer scratch, Reporter reporter)
      : stream(queue), report(reporter), arena_(scratch.data), scratch_(scratch) {}

  template <class T>
  T* take(std::int64_t count) {
    T* array = arena_.take<T>(count);
    const std::size_t available = scratch_.data != nullptr ? scratch_.bytes : 0;
    require(arena_.bytes_needed() <= available, report.operation, "scratch has ", available,
            " bytes, fewer than the call's scratch_bytes function asks for");
    return array;
  }

  cudaStream_t stream;
  Reporter report;
  Tuning tuning;

 private:
  Arena arena_;
  Buffer scratch_;
};

/// The kernels check entries as they read them.
inline void check_entries(CudaContext& /*context*/, const Lookups& /*lookups*/) {}

/// Every kernel starts with this. From Hopper on, a kernel may be launched while the one before it
/// still runs, and waits here, which hides most of the gap between the two.
__device__ inline void await_earlier_kernels() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

struct LaunchShape {
  std::int64_t blocks;
  int threads;
  std::size_t shared_bytes = 0;
  bool cooperative = false;
};

struct KernelTraits {
  /// Whether the code that this device runs has the wait of `await_earlier_kernels`.
  bool may_start_early;
  bool may_cooperate;
  int multiprocessors;
};

/// The first call for a kernel on a device also allows it `shared_bytes` of shared memory.
inline KernelTraits traits_of(const void* kernel, std::size_t shared_bytes) {
  static std::mutex mutex;
  static std::map<std::pair<const void*, int>, KernelTraits> known;
  int device = 0;
  check(cudaGetDevice(&device), "to find the current device");
  const std::lock_guard<std::mutex> lock(mutex);
  if (const auto found = known.find({kernel, device}); found != known.end()) return found->second;

  const auto device_attribute = [&](cudaDeviceAttr attribute) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, attribute, device), "to query the device");
    return value;
  };
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "to load a kernel for this GPU");
  if (shared_bytes > static_cast<std::size_t>(attributes.maxDynamicSharedSizeBytes)) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(shared_bytes)),
          "to reserve shared memory (cuembed needs an Ampere or newer GPU)");
  }
  // Graphs can capture an early start only from CUDA 12.3.
  const KernelTraits traits{attributes.ptxVersion >= 90 && CUDART_VERSION >= 12030,
                            device_attribute(cudaDevAttrCooperativeLaunch) != 0,
                            device_attribute(cudaDevAttrMultiProcessorCount)};
  return known[{kernel, device}] = traits;
}

template <class... Parameters, class... Arguments>
void launch(const CudaContext& context, void (*kernel)(Parameters...), LaunchShape shape,
            const Arguments&... arguments) {
  if (shape.blocks == 0) return;
  require(shape.blocks <= INT32_MAX, context.report.operation, "the input needs ", shape.blocks,
          " blocks, more than one launch can have");
  const KernelTraits traits = traits_of(reinterpret_cast<const void*>(kernel), shape.shared_bytes);
  cudaLaunchAttribute attribute{};
  if (shape.cooperative) {
    attribute.id = cudaLaunchAttributeCooperative;
    attribute.val.cooperative = 1;
  } else {
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(shape.blocks));
  config.blockDim = dim3(static_cast<unsigned>(shape.threads));
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = context.stream;
  config.attrs = &attribute;
  config.numAttrs = shape.cooperative || traits.may_start_early ? 1 : 0;
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "to launch a kernel");
}

/// This thread's place in a grid that strides over its work.
struct GridStride {
  std::int64_t first;
  std::int64_t step;
};

__device__ inline GridStride grid_stride() {
  return {std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x,
          std::int64_t{gridDim.x} * blockDim.x};
}

template <class F>
__global__ void for_each_kernel(std::int64_t count, const F f) {
  await_earlier_kernels();
  const std::int64_t i = grid_stride().first;
  if (i < count) f(static_cast<std::int32_t>(i));
}

template <class F>
void for_each(CudaContext& context, std::int64_t count, const F& f) {
  constexpr int threads = 256;
  launch(context, for_each_kernel<F>, {ceil_div<std::int64_t>(count, threads), threads}, count, f);
}

/// Reports bad offsets or bag ids, with the whole grid. Returns whether this thread met one.
__device__ inline bool check_cuts(const Lookups& lookups, const Reporter& report) {
  if (lookups.layout == Layout::fixed) return false;
  const bool is_csr = lookups.layout == Layout::csr;
  const std::int64_t count = is_csr ? std::int64_t{lookups.batch} + 1 : lookups.nnz;
  const GridStride grid = grid_stride();
  for (std::int64_t i = grid.first; i < count; i += grid.step) {
    Fault fault;
    if (is_csr) {
      fault = lookups.offset_fault(i);
    } else if (!lookups.in_batch(lookups.cuts[i])) {
      fault = lookups.bag_id_fault(i);
    }
    if (fault.kind == FaultKind::none) continue;
    report(fault);
    return true;
  }
  return false;
}

/// Calls `f` with the columns that a lane loads at once, as a compile-time constant. Rarely used
/// kernels leave out the pairs, to save compile time.
template <class T, bool with_pairs = true, class F>
void with_columns_per_lane(int columns, const F& f) {
  constexpr int full = 16 / sizeof(T);
  if (columns == full) return f(std::integral_constant<int, full>{});
  if constexpr (with_pairs) {
    if (columns == 2) return f(std::integral_constant<int, 2>{});
  }
  f(std::integral_constant<int, 1>{});
}

}  // namespace cuembed::detail::cuda

template <>
struct cuembed::detail::ContextOf<cuembed::Cuda> {
  using type = cuda::CudaContext;
};

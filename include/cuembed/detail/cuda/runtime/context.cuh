// The context of a CUDA call (its stream, scratch, tuning and error record), and `launch`, through
// which every kernel is started.
#pragma once

#include <cstddef>
#include <functional>

#include "cuembed/detail/base/arena.hpp"
#include "cuembed/detail/base/devices.hpp"
#include "cuembed/detail/cuda/runtime/device_traits.hpp"
#include "cuembed/detail/cuda/runtime/launch_bounds.hpp"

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

/// Lets the stream's next kernel start, once every block has called this or has ended.
__device__ inline void admit_next_kernel() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Every kernel calls this before it uses global memory. From Hopper on, a kernel may start while
/// the one before it still runs (programmatic dependent launch). It then waits here, which hides
/// most of the gap between the two.
__device__ inline void await_earlier_kernels() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  admit_next_kernel();
}

/// Lets a kernel run concurrently with the one before it, on the same stream. Its working blocks do
/// not wait for that kernel. One extra block does, so that whatever follows in the stream still
/// follows both.
struct Overlap {
  bool is_allowed = false;

  std::int64_t blocks_for(std::int64_t working) const { return working + (is_allowed ? 1 : 0); }

  /// A kernel calls this instead of `await_earlier_kernels`. Returns whether this block has work.
  /// The next kernel starts only once the working blocks have ended, because its blocks would
  /// otherwise fragment the register file.
  __device__ bool begin() const {
    const bool waits = only_waits();
    if (waits) admit_next_kernel();
    if (waits || !is_allowed) await_earlier_kernels();
    return !waits;
  }

  __device__ bool only_waits() const { return is_allowed && blockIdx.x == gridDim.x - 1; }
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

  /// Whether the arrays that `counted` has counted can still be taken.
  bool has_room_for(const Arena& counted) const {
    return scratch_.data != nullptr && arena_.mark() + counted.bytes_needed() <= scratch_.bytes;
  }

  std::size_t mark() const { return arena_.mark(); }
  void rewind(std::size_t mark) { arena_.rewind(mark); }

  cudaStream_t stream;
  Reporter report;
  int device_number = current_device();
  Tuning tuning = tuning_of(device_traits(device_number));
  Overlap overlap;
  /// See `sort_before_pooling`.
  std::function<void()> sort_after_plan;
  /// Whether a large pooling runs beside the sort, and slows its global memory accesses.
  bool memory_is_busy = false;
  /// False launches phases one by one, as on a device without cooperative launches.
  bool may_cooperate = true;
  /// Whether the pooling has done the work of `fill_bad_bags`.
  bool has_filled_bad_bags = false;

 private:
  Arena arena_;
  Buffer scratch_;
};

/// The kernels check entries as they read them.
inline void check_entries(CudaContext& /*context*/, const Lookups& /*lookups*/) {}

/// Whether a sort of this many keys is small enough to run beside a pooling.
inline bool may_overlap_sort(const CudaContext& context, std::int64_t keys, bool is_set) {
  return keys <= (is_set ? context.tuning.overlap.max_set_keys : context.tuning.overlap.max_keys);
}

/// Calls `sort()` just before the launch that pools, which comes after one that plans if the
/// pooling has parts.
template <class Sort>
void sort_before_pooling(CudaContext& context, bool has_parts, const Sort& sort) {
  if (!has_parts) return sort();
  context.sort_after_plan = sort;
}

/// Call this just before such a sort. The pooling that is launched after it, which reads `bytes`
/// and must need nothing from the sort, then runs beside it.
inline void overlap_sort_with_pooling(CudaContext& context, double bytes) {
  context.overlap.is_allowed = true;
  context.memory_is_busy = bytes >= context.tuning.overlap.busy_bytes;
}

/// When a kernel starts.
enum class Start : std::uint8_t {
  early,        // while the kernel before it still runs, where the device can
  as_cluster,   // the same, with all blocks in one cluster
  cooperative,  // after it has ended, with all blocks resident at once
};

struct LaunchShape {
  std::int64_t blocks;
  int threads;
  std::size_t shared_bytes = 0;
  Start start = Start::early;
};

template <class... Parameters, class... Arguments>
void launch(const CudaContext& context, void (*kernel)(Parameters...), LaunchShape shape,
            const Arguments&... arguments) {
  if (shape.blocks == 0) return;
  require(shape.blocks <= INT32_MAX, context.report.operation, "the input needs ", shape.blocks,
          " blocks, more than one launch can have");
#if defined(__HIPCC__)
  require(shape.start == Start::early, context.report.operation, "HIP has only plain launches");
  check(launch_on_hip(kernel, shape.blocks, shape.threads, shape.shared_bytes, context.stream,
                      arguments...),
        "to launch a kernel");
#else
  const auto* const address = reinterpret_cast<const void*>(kernel);
  const KernelTraits traits = traits_of(address, context.device_number);
  if (shape.shared_bytes > default_shared_bytes) allow_shared_bytes(address, traits.shared_bytes);
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (shape.start == Start::cooperative) {
    attributes[count].id = cudaLaunchAttributeCooperative;
    attributes[count++].val.cooperative = 1;
  } else if (traits.may_start_early) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.start == Start::as_cluster) {
    allow_large_clusters(address);
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.blocks), 1, 1};
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(shape.blocks));
  config.blockDim = dim3(static_cast<unsigned>(shape.threads));
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = context.stream;
  config.attrs = attributes;
  config.numAttrs = count;
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "to launch a kernel");
#endif
}

#if !defined(__HIPCC__)
/// Whether a cooperative launch of this shape is possible.
template <class... Parameters>
bool fits_at_once(const CudaContext& context, void (*kernel)(Parameters...), LaunchShape shape) {
  const auto* const address = reinterpret_cast<const void*>(kernel);
  const KernelTraits traits = traits_of(address, context.device_number);
  if (!context.may_cooperate || !traits.may_cooperate) return false;
  const int each =
      resident_blocks(address, context.device_number, shape.threads, shape.shared_bytes);
  return shape.blocks <= std::int64_t{each} * traits.multiprocessors;
}
#endif

/// This thread's first index and step in a grid-stride loop.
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

/// A quick look at this thread's CSR offsets, with several loads in flight. Partial offsets may
/// be suspect and yet good.
template <class Offset>
__device__ __forceinline__ bool has_suspect(const Offset* offsets, std::uint32_t last,
                                            std::uint32_t nnz, GridStride grid) {
  bool is_suspect = false;
#pragma unroll 4
  for (std::int64_t i = grid.first; i <= last; i += grid.step) {
    const Offset own = offsets[i];
    is_suspect |= (own > nnz) | (own < offsets[i > 0 ? i - 1 : 0]) | ((i == 0) & (own != 0)) |
                  ((i == last) & (own != nnz));
  }
  return is_suspect;
}

__device__ inline bool has_suspect_offset(const Lookups& bags, GridStride grid) {
  const void* const offsets = bags.offsets_or_ids.data;
  const std::uint32_t last = bags.last_stored_offset();
  return bags.offsets_or_ids.is_64_bit
             ? has_suspect(static_cast<const std::uint64_t*>(offsets), last, bags.nnz, grid)
             : has_suspect(static_cast<const std::uint32_t*>(offsets), last, bags.nnz, grid);
}

/// Reports bad offsets or bag ids, with the whole grid. Returns whether this thread met one.
__device__ inline bool check_bags(const Lookups& lookups, const Reporter& report,
                                  GridStride grid = grid_stride()) {
  if (lookups.layout == Layout::fixed) return false;
  const bool is_csr = lookups.layout == Layout::csr;
  const std::int64_t count = is_csr ? std::int64_t{lookups.batch} + 1 : lookups.nnz;
  if (is_csr && !has_suspect_offset(lookups, grid)) return false;
  for (std::int64_t i = grid.first; i < count; i += grid.step) {
    Fault fault;
    if (is_csr) {
      fault = lookups.offset_fault(i);
    } else if (!lookups.in_batch(lookups.offsets_or_ids[i])) {
      fault = lookups.bag_id_fault(i);
    }
    if (fault.kind == FaultKind::none) continue;
    report(fault);
    return true;
  }
  return false;
}

template <class Report>
__global__ void check_bags_kernel(const Lookups lookups, const Report report) {
  await_earlier_kernels();
  check_bags(lookups, report);
}

/// Checks CSR offsets in a launch of its own; `group_by_bag` checks COO bag ids. It is a template
/// so that only its callers compile the kernel.
template <class Report = Reporter>
void check_bags(CudaContext& context, const Lookups& lookups) {
  constexpr int threads = 256;
  if (lookups.layout != Layout::csr) return;
  launch(context, check_bags_kernel<Report>, {lookups.batch / threads + 1, threads}, lookups,
         context.report);
}

/// Calls `f` with the columns that a lane loads at once, as a compile-time constant: 16 bytes'
/// worth, 2 or 1. Rarely used kernels leave out the case of 2, to save compile time.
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

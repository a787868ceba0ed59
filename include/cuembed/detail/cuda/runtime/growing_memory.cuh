// Device memory that grows. A small block is copied to a larger one. A large one consists of pieces
// of physical memory, which the driver maps again at a longer range of addresses.
#pragma once

#include <cuda.h>

#include <memory>
#include <new>
#include <vector>

#include "cuembed/detail/base/growing_memory.hpp"
#include "cuembed/detail/cuda/runtime/context.cuh"

namespace cuembed::detail::cuda {

/// The driver's virtual memory calls. They are looked up, so that no program has to link libcuda.
struct MappingCalls {
  static const MappingCalls& get() {
    static const MappingCalls calls{};
    return calls;
  }

  template <class Function>
  static Function* find(const char* name) {
    void* address = nullptr;
#if CUDART_VERSION >= 12050
    check(cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault), name);
#else
    check(cudaGetDriverEntryPoint(name, &address, cudaEnableDefault), name);
#endif
    if (address == nullptr) throw CudaError(join_text("the CUDA driver lacks ", name));
    return reinterpret_cast<Function*>(address);
  }

  decltype(&cuMemGetAllocationGranularity) granularity =
      find<decltype(cuMemGetAllocationGranularity)>("cuMemGetAllocationGranularity");
  decltype(&cuDeviceGetAttribute) attribute =
      find<decltype(cuDeviceGetAttribute)>("cuDeviceGetAttribute");
  decltype(&cuMemCreate) create = find<decltype(cuMemCreate)>("cuMemCreate");
  decltype(&cuMemRelease) release = find<decltype(cuMemRelease)>("cuMemRelease");
  decltype(&cuMemAddressReserve) reserve =
      find<decltype(cuMemAddressReserve)>("cuMemAddressReserve");
  decltype(&cuMemAddressFree) unreserve = find<decltype(cuMemAddressFree)>("cuMemAddressFree");
  decltype(&cuMemMap) map = find<decltype(cuMemMap)>("cuMemMap");
  decltype(&cuMemUnmap) unmap = find<decltype(cuMemUnmap)>("cuMemUnmap");
  decltype(&cuMemSetAccess) set_access = find<decltype(cuMemSetAccess)>("cuMemSetAccess");
};

inline void check_mapping(CUresult status, const char* doing) {
  if (status == CUDA_ERROR_OUT_OF_MEMORY) throw std::bad_alloc();
  if (status == CUDA_SUCCESS) return;
  throw CudaError(join_text("CUDA failed ", doing, ": driver error ", static_cast<int>(status)));
}

inline void check_allocation(cudaError_t status) {
  if (status != cudaErrorMemoryAllocation) return check(status, "to allocate");
  static_cast<void>(cudaGetLastError());
  throw std::bad_alloc();
}

/// Frees memory at any time, even while a stream of this thread is being captured.
template <auto release>
void release_quietly(void* memory) noexcept {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  static_cast<void>(cudaThreadExchangeStreamCaptureMode(&mode));
  static_cast<void>(release(memory));
  static_cast<void>(cudaThreadExchangeStreamCaptureMode(&mode));
}

struct PhysicalPiece {
  PhysicalPiece(const CUmemAllocationProp& where, std::size_t size) : bytes(size) {
    check_mapping(MappingCalls::get().create(&handle, bytes, &where, 0), "to allocate");
  }
  ~PhysicalPiece() { MappingCalls::get().release(handle); }
  PhysicalPiece(const PhysicalPiece&) = delete;
  PhysicalPiece& operator=(const PhysicalPiece&) = delete;

  CUmemGenericAllocationHandle handle = 0;
  std::size_t bytes;
};

/// A range of addresses, with pieces mapped one after another from its start.
struct MappedRange {
  explicit MappedRange(std::size_t bytes) : reserved(bytes) {
    check_mapping(MappingCalls::get().reserve(&first, bytes, 0, 0, 0), "to reserve addresses");
  }
  ~MappedRange() {
    while (!pieces.empty()) pop();
    MappingCalls::get().unreserve(first, reserved);
  }
  MappedRange(const MappedRange&) = delete;
  MappedRange& operator=(const MappedRange&) = delete;

  void push(const std::shared_ptr<PhysicalPiece>& piece) {
    pieces.reserve(pieces.size() + 1);
    check_mapping(MappingCalls::get().map(first + mapped, piece->bytes, 0, piece->handle, 0),
                  "to map memory");
    pieces.push_back(piece);
    mapped += piece->bytes;
  }

  void pop() {
    mapped -= pieces.back()->bytes;
    MappingCalls::get().unmap(first + mapped, pieces.back()->bytes);
    pieces.pop_back();
  }

  CUdeviceptr first = 0;
  std::size_t reserved;
  std::size_t mapped = 0;
  std::vector<std::shared_ptr<PhysicalPiece>> pieces;
};

inline void wait_for(CudaContext& context) {
  check(cudaStreamSynchronize(context.stream), "while waiting for a stream");
}

inline void zero_bytes(CudaContext& context, void* first, std::size_t bytes) {
  if (bytes > 0) check(cudaMemsetAsync(first, 0, bytes, context.stream), "to clear memory");
}

class DeviceMemory final : public GrowingMemory {
 public:
  /// It waits for the context's stream, which must be the only one that still uses the block.
  void grow(CudaContext& context, std::size_t bytes) {
    if (bytes <= bytes_) return;
    Block block;
    std::unique_ptr<MappedRange> range;
    void* larger = nullptr;
    if (range_ || (bytes >= least_mapped_bytes && can_map(context.device_number))) {
      range = map(context.device_number, bytes);
      larger = reinterpret_cast<void*>(range->first);  // NOLINT(performance-no-int-to-ptr)
    } else {
      check_allocation(cudaMalloc(&larger, bytes));
      block.reset(larger);
    }
    if (block_) {
      check(cudaMemcpyAsync(larger, data_, bytes_, cudaMemcpyDeviceToDevice, context.stream),
            "to copy memory");
    }
    zero_bytes(context, static_cast<char*>(larger) + bytes_, bytes - bytes_);
    wait_for(context);
    block_ = std::move(block);
    range_ = std::move(range);
    data_ = larger;
    bytes_ = bytes;
  }

  void shrink(std::size_t bytes) noexcept override {
    bytes_ = bytes;
    while (range_ && !range_->pieces.empty() &&
           range_->mapped - range_->pieces.back()->bytes >= bytes) {
      range_->pop();
    }
  }

 private:
  struct Free {
    void operator()(void* memory) const { release_quietly<cudaFree>(memory); }
  };
  using Block = std::unique_ptr<void, Free>;

  /// A piece takes at least 2 MB, which a thousand small tables could not afford.
  static constexpr std::size_t least_mapped_bytes = 32 << 20;

  static bool can_map(int device) {
    int can = 0;
    check_mapping(MappingCalls::get().attribute(
                      &can, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, device),
                  "to ask about virtual memory");
    return can != 0;
  }

  /// A new range with the present pieces and more. The present range stays valid beside it.
  std::unique_ptr<MappedRange> map(int device, std::size_t bytes) const {
    CUmemAllocationProp where{};
    where.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    where.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    where.location.id = device;
    std::size_t granule = 0;
    check_mapping(
        MappingCalls::get().granularity(&granule, &where, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
        "to ask about virtual memory");
    auto range = std::make_unique<MappedRange>(round_up(bytes, granule));
    if (range_) {
      for (const auto& piece : range_->pieces) range->push(piece);
    }
    // What is copied from a small block gets a piece of its own, so that `shrink` can free the
    // rest.
    for (const std::size_t end : {round_up(bytes_, granule), range->reserved}) {
      if (end <= range->mapped) continue;
      range->push(std::make_shared<PhysicalPiece>(where, end - range->mapped));
    }
    const CUmemAccessDesc access{where.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    check_mapping(MappingCalls::get().set_access(range->first, range->mapped, &access, 1),
                  "to map memory");
    return range;
  }

  Block block_;
  std::unique_ptr<MappedRange> range_;
};

/// `memory` may be null.
inline void grow(CudaContext& context, std::unique_ptr<GrowingMemory>& memory, std::size_t bytes) {
  if (!memory) memory = std::make_unique<DeviceMemory>();
  static_cast<DeviceMemory&>(*memory).grow(context, bytes);
}

/// A zero that both the host and the device can reach.
inline std::shared_ptr<std::uint64_t> make_shared_word(CudaContext& /*context*/) {
  void* memory = nullptr;
  check_allocation(cudaHostAlloc(&memory, sizeof(std::uint64_t), cudaHostAllocMapped));
  return {new (memory) std::uint64_t{0}, release_quietly<cudaFreeHost>};
}

/// It waits.
inline void read_back(CudaContext& context, void* host, const void* from, std::size_t bytes) {
  if (bytes == 0) return;
  check(cudaMemcpyAsync(host, from, bytes, cudaMemcpyDeviceToHost, context.stream),
        "to copy to the host");
  wait_for(context);
}

}  // namespace cuembed::detail::cuda

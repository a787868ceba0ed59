// Pins host memory for the GPU. CUDA pins no byte twice, and views of one array may overlap.
#include <algorithm>
#include <map>

#include "cuembed/detail/cuda/runtime/device_traits.hpp"
#include "gpu/gpu.hpp"

namespace cuembed::python::gpu {
namespace {

using detail::cuda::check;

void* to_pointer(std::intptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(*-int-to-ptr)
}

struct PinnedRange {
  std::intptr_t first;
  bool is_read_only;
  std::weak_ptr<void> pin;
};

/// The ranges that we have pinned, keyed by their ends. Never destroyed: a table may outlive it.
std::map<std::intptr_t, PinnedRange>& pinned_ranges() {
  static auto* all = new std::map<std::intptr_t, PinnedRange>;
  return *all;
}

bool is_pinned_by_others(std::intptr_t address) {
  cudaPointerAttributes found{};
  check(cudaPointerGetAttributes(&found, to_pointer(address)), "to look an address up");
  return found.type != cudaMemoryTypeUnregistered;
}

std::shared_ptr<void> pin_range(std::intptr_t first, std::intptr_t end, bool is_read_only) {
  if (is_pinned_by_others(first) && is_pinned_by_others(end - 1)) return nullptr;
  // Without this ability the pages are pinned as writable, which fails only if they are protected.
  is_read_only =
      is_read_only && detail::cuda::device_attribute(cudaDevAttrHostRegisterReadOnlySupported,
                                                     detail::cuda::current_device()) != 0;
  const unsigned flags = cudaHostRegisterPortable | cudaHostRegisterMapped |
                         (is_read_only ? cudaHostRegisterReadOnly : 0);
  check(cudaHostRegister(to_pointer(first), end - first, flags), "to pin memory");
  const std::shared_ptr<void> made(to_pointer(first), [end](void* start) {
    pinned_ranges().erase(end);
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    static_cast<void>(cudaThreadExchangeStreamCaptureMode(&mode));
    static_cast<void>(cudaHostUnregister(start));
    static_cast<void>(cudaThreadExchangeStreamCaptureMode(&mode));
  });
  pinned_ranges()[end] = {first, is_read_only, made};
  return made;
}

/// The device's address of a byte less the host's. Only a device with
/// cudaDevAttrCanUseHostPointerForRegisteredMem is sure to give 0.
std::intptr_t shift_of(std::intptr_t address) {
  void* on_device = nullptr;
  check(cudaHostGetDevicePointer(&on_device, to_pointer(address), 0), "to map pinned memory");
  return reinterpret_cast<std::intptr_t>(on_device) - address;
}

}  // namespace

Pinned pin(std::intptr_t first, std::intptr_t end, bool is_read_only) {
  Pinned pinned;
  std::vector<std::intptr_t> probes;
  while (first < end) {
    probes.push_back(first);
    const auto next = pinned_ranges().upper_bound(first);
    const std::intptr_t gap_end =
        next == pinned_ranges().end() ? end : std::min(next->second.first, end);
    if (first < gap_end) {
      pinned.ranges.push_back(pin_range(first, gap_end, is_read_only));
      first = gap_end;
      continue;
    }
    if (next->second.is_read_only && !is_read_only) {
      throw std::invalid_argument(
          "CachedTable: another cache has a read-only view of the same memory");
    }
    pinned.ranges.push_back(next->second.pin.lock());
    first = next->first;
  }
  pinned.shift = shift_of(end - 1);
  for (const std::intptr_t address : probes) {
    if (shift_of(address) == pinned.shift) continue;
    throw std::invalid_argument(
        "CachedTable: part of the table was pinned before, and this GPU does not map the parts "
        "side by side; make the cache of the larger array first");
  }
  return pinned;
}

}  // namespace cuembed::python::gpu

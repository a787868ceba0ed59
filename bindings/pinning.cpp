// Pins host memory for the GPU. CUDA pins no byte twice, and views of one array may overlap.
#include <algorithm>
#include <map>

#include "cuembed/cuda/status.hpp"
#include "gpu.hpp"

namespace cuembed::python::gpu {
namespace {

using detail::cuda::check;

void* address_of(std::intptr_t place) {
  return reinterpret_cast<void*>(place);  // NOLINT(*-int-to-ptr)
}

struct Stretch {
  std::intptr_t first;
  bool is_read_only;
  std::weak_ptr<void> pin;
};

/// By their ends. Never destroyed: a table may outlive it.
std::map<std::intptr_t, Stretch>& stretches() {
  static auto* all = new std::map<std::intptr_t, Stretch>;
  return *all;
}

bool is_pinned_by_others(std::intptr_t place) {
  cudaPointerAttributes found{};
  check(cudaPointerGetAttributes(&found, address_of(place)), "to look an address up");
  return found.type != cudaMemoryTypeUnregistered;
}

std::shared_ptr<void> pin_stretch(std::intptr_t first, std::intptr_t end, bool is_read_only) {
  if (is_pinned_by_others(first) && is_pinned_by_others(end - 1)) return nullptr;
  const unsigned flags = cudaHostRegisterPortable | cudaHostRegisterMapped |
                         (is_read_only ? cudaHostRegisterReadOnly : 0);
  check(cudaHostRegister(address_of(first), end - first, flags), "to pin memory");
  const std::shared_ptr<void> made(address_of(first), [end](void* start) {
    stretches().erase(end);
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    static_cast<void>(cudaThreadExchangeStreamCaptureMode(&mode));
    static_cast<void>(cudaHostUnregister(start));
    static_cast<void>(cudaThreadExchangeStreamCaptureMode(&mode));
  });
  stretches()[end] = {first, is_read_only, made};
  return made;
}

}  // namespace

Pinned pin(std::intptr_t first, std::intptr_t end, bool is_read_only) {
  Pinned pinned;
  while (first < end) {
    const auto next = stretches().upper_bound(first);
    const std::intptr_t gap_end =
        next == stretches().end() ? end : std::min(next->second.first, end);
    if (first < gap_end) {
      pinned.push_back(pin_stretch(first, gap_end, is_read_only));
      first = gap_end;
      continue;
    }
    if (next->second.is_read_only && !is_read_only) {
      throw std::invalid_argument(
          "CachedTable: another cache has a read-only view of the same memory");
    }
    pinned.push_back(next->second.pin.lock());
    first = next->first;
  }
  return pinned;
}

}  // namespace cuembed::python::gpu

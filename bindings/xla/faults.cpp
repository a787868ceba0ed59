#include "xla/faults.hpp"

#include <cstdio>
#include <map>
#include <mutex>
#include <vector>

#include "cuembed/cuda_errors.hpp"
#include "gpu/gpu.hpp"

namespace cuembed::python::xla {
namespace {

using detail::cuda::check;

struct Records {
  std::mutex mutex;
  std::map<int, CudaErrors> by_device;
};

/// Never destroyed: by then the CUDA runtime may be gone.
Records& records() {
  static auto* all = new Records;
  return *all;
}

/// Calls `f` with the record of the current device, which XLA has selected for its handlers.
template <class F>
auto with_record(const F& f) {
  int device = 0;
  check(cudaGetDevice(&device), "to find the current device");
  std::unique_lock<std::mutex> lock(records().mutex);
  if (records().by_device.count(device) == 0) {
    // Allocating may wait for this device, and that for a collective of another device's thread.
    lock.unlock();
    // A handler may not take the GIL, so this cannot be a Python warning.
    if (const std::string notice = gpu::ptx_notice_for(device); !notice.empty()) {
      static_cast<void>(std::fprintf(stderr, "Warning: %s\n", notice.c_str()));
    }
    CudaErrors made;
    lock.lock();
    records().by_device.try_emplace(device, std::move(made));
  }
  return f(records().by_device.at(device));
}

std::vector<int> devices_in_use() {
  const std::lock_guard<std::mutex> lock(records().mutex);
  std::vector<int> devices;
  devices.reserve(records().by_device.size());
  for (const auto& [device, errors] : records().by_device) devices.push_back(device);
  return devices;
}

}  // namespace

ErrorRecord fault_record() {
  return with_record([](const CudaErrors& errors) -> ErrorRecord { return errors; });
}

void throw_earlier_fault(cudaStream_t stream, const char* remark) {
  with_record([&](CudaErrors& errors) {
    if (errors.pending()) errors.throw_if_pending(stream, remark);
  });
}

void finish(cudaStream_t stream) {
  check(cudaStreamSynchronize(stream), "while waiting for a stream");
  with_record([&](CudaErrors& errors) { errors.throw_if_pending(stream); });
}

bool has_fault_records() { return !devices_in_use().empty(); }

void synchronize_faults() {
  for (const int device : devices_in_use()) {
    const gpu::DeviceGuard guard(device);
    check(cudaDeviceSynchronize(), "while waiting for a device");
    try {
      with_record([](CudaErrors& errors) { errors.throw_if_pending(nullptr); });
    } catch (...) {
      // The record must be clear before XLA's streams run anything else.
      check(cudaStreamSynchronize(nullptr), "to clear an error record");
      throw;
    }
  }
}

}  // namespace cuembed::python::xla

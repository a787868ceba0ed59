// All that the bindings ask of the CUDA runtime. gpu.cpp has it; no_gpu.cpp stands in for it in a
// CPU-only build. Call these with the GIL held: it guards the error records, and waits release it.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cuembed/detail/base/devices.hpp"

struct CUctx_st;
struct CUevent_st;

namespace cuembed::python::gpu {

/// Null is the legacy default stream.
using Stream = CUstream_st*;

constexpr bool is_built = CUEMBED_WITH_CUDA != 0;
constexpr const char* how_to_build =
    "this build of cuembed is CPU-only. For the CUDA back end, install it again with "
    "CUEMBED_CUDA=ON in the environment: CUEMBED_CUDA=ON pip install --force-reinstall "
    "--no-cache-dir <the source folder, archive or git URL>";

/// Makes a device current while it lives. Then the thread has its own context again, or none if it
/// had none: selecting its old device instead would create a context there.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();  // NOLINT(performance-trivially-destructible): only without CUDA
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  // NOLINTNEXTLINE(clang-diagnostic-unused-private-field): only without CUDA
  std::optional<CUctx_st*> previous_;
};

bool is_capturing(Stream stream);
/// The same test for use outside a call, where the stream's device is not known.
bool is_capturing_on_any_device(Stream stream);
/// A number that no other capture has, or 0 if the stream is not being captured.
std::uint64_t capture_id(Stream stream);

/// Makes later work on `after` wait for what is on `before` now. The host does not wait.
void order(Stream before, Stream after);

/// A point in a stream that is not being captured. It stays valid when that stream is destroyed.
class Event {
 public:
  explicit Event(Stream stream);
  void order_before(Stream other) const;

 private:
  Stream stream_;
  std::shared_ptr<CUevent_st> event_;
};

/// A stream of our own on the current device, for work that may run beside the caller's.
Stream background_stream(int device);
/// These two waits raise no deferred error. The first may run while another stream is being
/// captured.
void wait_quietly(Stream stream);
void wait_for_device();
/// Waits, without the GIL, until `is_done()` or until the stream has run dry. It raises none
/// either.
void wait_until(Stream stream, const std::function<bool()>& is_done);

/// Every GPU can reach the host's bytes from `first` up to `end` while this lives.
struct Pinned {
  std::vector<std::shared_ptr<void>> ranges;
  /// From a byte's address on the host to its address on the current device. It is 0 on most.
  std::intptr_t shift = 0;

  void* on_device(void* host) const { return static_cast<char*>(host) + shift; }
};
Pinned pin(std::intptr_t first, std::intptr_t end, bool is_read_only);

/// Holds the objects until a later `release_finished` finds that `stream` has got this far or, if
/// it is being captured, that its graph is gone.
void keep_until_done(Stream stream, std::vector<nanobind::object>&& objects);
void release_finished();

/// The error record of a stream of the current device. It is made on first use and kept for good,
/// as a captured graph may report to it at any time.
ErrorRecord error_record(int device, Stream stream);

/// Gives `ptx_notice_for` as a Python warning, the first time that it is called for a device.
void warn_of_ptx(int device);

/// Throws a fault that has already arrived on that record, as an earlier call's.
void throw_earlier_fault(int device, Stream stream, const char* operation);

/// Waits for a stream of the current device, then throws its fault, if any.
void finish(int device, Stream stream);

/// Copies to the host in stream order, and waits for it.
void read(void* host, const void* device_memory, std::size_t bytes, Stream stream);

/// The devices that have an error record.
std::vector<int> devices_in_use();

/// Waits for one stream, or for every device in use, and throws the first fault recorded there.
void synchronize(Stream stream);
void synchronize_all();

/// Throws `CudaError` if there is no driver or no device.
int device_count();
/// One line for each device. It throws likewise.
std::vector<std::string> describe_devices();
int runtime_version();

/// Empty unless this build leaves it to the driver to compile the kernels for that device.
std::string ptx_notice_for(int device);

}  // namespace cuembed::python::gpu

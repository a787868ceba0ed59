#include "gpu/gpu.hpp"

#include <functional>
#include <list>
#include <map>
#include <set>
#include <thread>
#include <tuple>

#include "cuembed/cuda_errors.hpp"
#include "cuembed/detail/cuda/runtime/device_traits.hpp"
#include "gpu/driver.hpp"
#include "gpu/machine_code.hpp"

namespace cuembed::python::gpu {
namespace {

using detail::join_text;
using detail::cuda::check;

struct StreamKey {
  int device;
  Stream stream;
  std::thread::id thread;  // only for the per-thread default stream, whose handle all threads share

  StreamKey(int on_device, Stream handle)
      : device(on_device),
        stream(handle),
        thread(handle == cudaStreamPerThread ? std::this_thread::get_id() : std::thread::id()) {}

  bool operator<(const StreamKey& other) const {
    return std::tie(device, stream, thread) < std::tie(other.device, other.stream, other.thread);
  }
};

/// Never destroyed: by then the CUDA runtime may be gone.
std::map<StreamKey, CudaErrors>& records() {
  static auto* all = new std::map<StreamKey, CudaErrors>;
  return *all;
}

CudaErrors& record_of(int device, Stream stream) { return records()[{device, stream}]; }

std::shared_ptr<CUevent_st> record_event(Stream stream) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "to create an event");
  // Any thread may be the last owner, even one with no context.
  std::shared_ptr<CUevent_st> owned(event, driver().destroy_event);
  check(cudaEventRecord(event, stream), "to record an event");
  return owned;
}

/// A test for whether `stream` has run what is on it now.
std::function<bool()> watch_stream(Stream stream) {
  return [event = record_event(stream)] { return cudaEventQuery(event.get()) == cudaSuccess; };
}

/// A test for whether the graph that `stream` is captured into, and every copy of it, is gone.
std::function<bool()> watch_graph(Stream stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cudaGraph_t graph = nullptr;
  check(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph), "to query a stream");
  using Token = std::shared_ptr<int>;
  auto token = std::make_unique<Token>(std::make_shared<int>());
  const std::weak_ptr<int> watcher = *token;
  const auto destroy = [](void* owned) { delete static_cast<Token*>(owned); };
  cudaUserObject_t object = nullptr;
  check(cudaUserObjectCreate(&object, token.release(), +destroy, 1, cudaUserObjectNoDestructorSync),
        "to tie memory to a graph");
  check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove),
        "to tie memory to a graph");
  return [watcher] { return watcher.expired(); };
}

struct Kept {
  std::function<bool()> is_done;
  std::vector<nanobind::object> objects;
};

/// Never destroyed: by then Python is gone.
std::list<Kept>& kept() {
  static auto* all = new std::list<Kept>;
  return *all;
}

void wait_for_stream(Stream stream) {
  {
    const nanobind::gil_scoped_release released;
    check(cudaStreamSynchronize(stream), "while waiting for a stream");
  }
  release_finished();
}

}  // namespace

DeviceGuard::DeviceGuard(int device) {
  CUctx_st* context = nullptr;
  if (int current = 0; driver().get_device(&current) == 0) {
    if (current == device) return;
    driver().get_context(&context);
  }
  check(cudaSetDevice(device), "to select a device");
  previous_ = context;
}

DeviceGuard::~DeviceGuard() {
  if (previous_) driver().set_context(*previous_);
}

bool is_capturing(Stream stream) {
  // The legacy stream cannot be captured, and asking about it fails while another stream is.
  if (stream == nullptr) return false;
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream, &status), "to query a stream");
  return status != cudaStreamCaptureStatusNone;
}

bool is_capturing_on_any_device(Stream stream) {
  if (stream == nullptr) return false;
  // A thread with no context borrows one that exists, or the runtime would make one on device 0.
  std::optional<DeviceGuard> borrowed;
  if (int current = 0; !records().empty() && driver().get_device(&current) != 0) {
    borrowed.emplace(records().begin()->first.device);
  }
  return is_capturing(stream);
}

std::uint64_t capture_id(Stream stream) {
  if (!is_capturing(stream)) return 0;
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(stream, &status, &id), "to query a stream");
  return id + 1;
}

void order(Stream before, Stream after) {
  if (before == after) return;
  check(cudaStreamWaitEvent(after, record_event(before).get()), "to order two streams");
}

// The legacy stream is never destroyed, so its event can wait until another stream needs it.
Event::Event(Stream stream)
    : stream_(stream), event_(stream != nullptr ? record_event(stream) : nullptr) {}

void Event::order_before(Stream other) const {
  if (!event_) return order(stream_, other);
  if (other != stream_ || other == cudaStreamPerThread) {
    check(cudaStreamWaitEvent(other, event_.get()), "to order two streams");
  }
}

Stream background_stream(int device) {
  static std::map<int, Stream> streams;
  Stream& stream = streams[device];
  if (stream != nullptr) return stream;
  const detail::cuda::RelaxedCapture relaxed;
  // A prefetch's few blocks must not queue behind the thousands of the kernels that it overlaps.
  int least = 0;
  int greatest = 0;
  check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "to find the streams' priorities");
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, greatest), "to make a stream");
  return stream;
}

void wait_quietly(Stream stream) {
  const detail::cuda::RelaxedCapture relaxed;
  wait_for_stream(stream);
}

void wait_for_device() {
  const nanobind::gil_scoped_release released;
  check(cudaDeviceSynchronize(), "while waiting for a device");
}

void wait_until(Stream stream, const std::function<bool()>& is_done) {
  const nanobind::gil_scoped_release released;
  while (!is_done()) {
    const cudaError_t status = cudaStreamQuery(stream);
    if (status != cudaErrorNotReady) return check(status, "while waiting for a stream");
  }
}

void keep_until_done(Stream stream, std::vector<nanobind::object>&& objects) {
  kept().push_back(
      {is_capturing(stream) ? watch_graph(stream) : watch_stream(stream), std::move(objects)});
}

void release_finished() {
  if (kept().empty()) return;
  // Dropping an object can let another thread in, so none is dropped until the loop is over.
  std::list<Kept> finished;
  const detail::cuda::RelaxedCapture relaxed;
  for (auto next = kept().begin(); next != kept().end();) {
    const auto entry = next++;
    if (entry->is_done()) finished.splice(finished.end(), kept(), entry);
  }
}

ErrorRecord error_record(int device, Stream stream) { return record_of(device, stream); }

void warn_of_ptx(int device) {
  static std::set<int> seen;
  if (!seen.insert(device).second) return;
  const std::string notice = ptx_notice_for(device);
  if (!notice.empty() && PyErr_WarnEx(PyExc_RuntimeWarning, notice.c_str(), 2) != 0) {
    throw nanobind::python_error();
  }
}

void throw_earlier_fault(int device, Stream stream, const char* operation) {
  CudaErrors& errors = record_of(device, stream);
  if (!errors.pending()) return;
  errors.throw_if_pending(stream, join_text(" (this error is an earlier call's, on the same "
                                            "stream; the present call to ",
                                            operation, " did not run)"));
}

void finish(int device, Stream stream) {
  wait_for_stream(stream);
  record_of(device, stream).throw_if_pending(stream);
}

void read(void* host, const void* device_memory, std::size_t bytes, Stream stream) {
  const nanobind::gil_scoped_release released;
  // A copy to pageable memory would hold up other threads' CUDA calls while it waits its turn.
  check(cudaStreamSynchronize(stream), "while waiting for a stream");
  check(cudaMemcpyAsync(host, device_memory, bytes, cudaMemcpyDeviceToHost, stream),
        "to read a result");
  check(cudaStreamSynchronize(stream), "while waiting for a stream");
}

std::vector<int> devices_in_use() {
  std::vector<int> devices;
  for (const auto& [key, errors] : records()) {
    if (devices.empty() || devices.back() != key.device) devices.push_back(key.device);
  }
  return devices;
}

void synchronize(Stream stream) {
  bool has_record = false;
  for (const int device : devices_in_use()) {
    if (records().count({device, stream}) == 0) continue;
    has_record = true;
    const DeviceGuard guard(device);
    finish(device, stream);
  }
  if (!has_record) wait_for_stream(stream);
}

// A record's stream may have been destroyed, so this touches only whole devices.
void synchronize_all() {
  for (const int device : devices_in_use()) {
    const DeviceGuard guard(device);
    wait_for_device();
    release_finished();
  }
  for (auto& [key, errors] : records()) {
    if (!errors.pending()) continue;
    const DeviceGuard guard(key.device);
    try {
      errors.throw_if_pending(nullptr);
    } catch (...) {
      // The record must be clear before its own stream runs anything else.
      wait_for_stream(nullptr);
      throw;
    }
  }
}

int device_count() {
  static const int count = [] {
    int found = 0;
    check(cudaGetDeviceCount(&found), "to find a device");
    return found;
  }();
  return count;
}

std::vector<std::string> describe_devices() {
  std::vector<std::string> lines;
  for (int device = 0; device < device_count(); ++device) {
    cudaDeviceProp found{};
    check(cudaGetDeviceProperties(&found, device), "to describe a device");
    lines.push_back(join_text(found.name, ", sm_", found.major, found.minor, ", ",
                              found.totalGlobalMem >> 30, " GiB"));
    const detail::cuda::DeviceTraits planned = detail::cuda::device_traits(device);
    if (planned.multiprocessors != found.multiProcessorCount ||
        planned.capability != detail::cuda::capability_of(device)) {
      lines.back() += join_text(", imitating sm_", planned.capability, " with ",
                                planned.multiprocessors, " multiprocessors");
    }
  }
  return lines;
}

int runtime_version() { return CUDART_VERSION; }

std::string ptx_notice_for(int device) {
  int driver_version = 0;
  check(cudaDriverGetVersion(&driver_version), "to find the driver's version");
  return ptx_notice(CUEMBED_CUDA_ARCHITECTURES, detail::cuda::capability_of(device), CUDART_VERSION,
                    driver_version);
}

}  // namespace cuembed::python::gpu

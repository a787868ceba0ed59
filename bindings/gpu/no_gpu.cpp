// gpu.hpp in a CPU-only build. A GPU array is refused before any of this is reached.
#include <stdexcept>

#include "gpu/gpu.hpp"

namespace cuembed::python::gpu {
namespace {

[[noreturn]] void unavailable() { throw std::invalid_argument(how_to_build); }

}  // namespace

DeviceGuard::DeviceGuard(int /*device*/) { unavailable(); }
DeviceGuard::~DeviceGuard() = default;
Event::Event(Stream stream) : stream_(stream) { unavailable(); }
void Event::order_before(Stream other) const { order(stream_, other); }

bool is_capturing(Stream /*stream*/) { unavailable(); }
bool is_capturing_on_any_device(Stream /*stream*/) { unavailable(); }
std::uint64_t capture_id(Stream /*stream*/) { unavailable(); }
void order(Stream /*before*/, Stream /*after*/) { unavailable(); }
Stream background_stream(int /*device*/) { unavailable(); }
void wait_quietly(Stream /*stream*/) { unavailable(); }
void wait_for_device() { unavailable(); }
void wait_until(Stream /*stream*/, const std::function<bool()>& /*is_done*/) { unavailable(); }
Pinned pin(std::intptr_t /*first*/, std::intptr_t /*end*/, bool /*is_read_only*/) { unavailable(); }
void keep_until_done(Stream /*stream*/, std::vector<nanobind::object>&& /*objects*/) {
  unavailable();
}
void release_finished() { unavailable(); }
ErrorRecord error_record(int /*device*/, Stream /*stream*/) { unavailable(); }
void warn_of_ptx(int /*device*/) { unavailable(); }
void throw_earlier_fault(int /*device*/, Stream /*stream*/, const char* /*name*/) { unavailable(); }
void finish(int /*device*/, Stream /*stream*/) { unavailable(); }
void read(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/, Stream /*stream*/) {
  unavailable();
}
void synchronize(Stream /*stream*/) { unavailable(); }
std::string ptx_notice_for(int /*device*/) { unavailable(); }

std::vector<int> devices_in_use() { return {}; }
void synchronize_all() {}
int device_count() { return 0; }
std::vector<std::string> describe_devices() { return {}; }
int runtime_version() { return 0; }

}  // namespace cuembed::python::gpu

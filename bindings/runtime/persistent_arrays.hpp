// Arrays that we allocate once and use in many calls, on any stream.
#pragma once

#include "runtime/call.hpp"

namespace cuembed::python {

class PersistentArrays {
 public:
  PersistentArrays() = default;
  /// `arrays` is a tuple of those that `call` has allocated and written. It waits for them, so that
  /// no later call needs to be ordered after this one.
  PersistentArrays(Call& call, const char* name, nb::tuple arrays)
      : name_(name),
        framework_(call.framework_of({arrays[0], name})),
        arrays_(std::move(arrays)),
        own_stream_(call.stream()) {
    call.order_with(name_, framework_);
    call.wait();
  }

  /// Call this before allocating the arrays.
  static void refuse_under_capture(const Call& call) {
    call.refuse_under_capture("the constructor", "waits for the GPU");
  }

  /// On a GPU, keeps the arrays alive until `call` is done, if it is on another stream or captured.
  void use_in(Call& call) const {
    if (!arrays_.is_valid() || !call.device().on_gpu()) return;
    call.order_with(name_, framework_);
    if (call.is_capturing() || call.stream() != own_stream_) call.hold(arrays_);
  }

 private:
  const char* name_ = nullptr;
  Framework framework_;
  nb::object arrays_;
  gpu::Stream own_stream_ = nullptr;
};

}  // namespace cuembed::python

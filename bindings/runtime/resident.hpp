// Arrays that we allocate once and use in many calls, on any stream.
#pragma once

#include "runtime/call.hpp"

namespace cuembed::python {

class Resident {
 public:
  Resident() = default;
  /// `arrays` is a tuple of those that `call` has allocated and written. It waits for them, so that
  /// no later call needs to be ordered after this one.
  Resident(Call& call, const char* name, nb::tuple arrays)
      : name_(name),
        framework_(call.framework_of({arrays[0], name})),
        arrays_(std::move(arrays)),
        home_(call.stream()) {
    call.involve(name_, framework_);
    call.wait();
  }

  /// Before `call` allocates them.
  static void refuse_under_capture(const Call& call) {
    call.refuse_under_capture("the constructor", "waits for the GPU");
  }

  void lend_to(Call& call) const {
    if (!arrays_.is_valid() || !call.place().on_gpu()) return;
    call.involve(name_, framework_);
    if (call.is_capturing() || call.stream() != home_) call.hold(arrays_);
  }

 private:
  const char* name_ = nullptr;
  Framework framework_;
  nb::object arrays_;
  gpu::Stream home_ = nullptr;
};

}  // namespace cuembed::python

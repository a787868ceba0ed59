// Where a call runs.
#pragma once

#include "cuembed/detail/base/errors.hpp"
#include "cuembed/detail/base/views.hpp"

struct CUstream_st;

namespace cuembed {

/// Runs a call on the CPU. It returns when the result is there, and throws on a bad index or
/// offset.
struct Cpu {
  /// The most threads to use; 0 stands for the default. The result does not depend on it.
  int threads = 0;
};

/// Queues a call on a stream of the current CUDA device. It allocates nothing and never waits.
struct Cuda {
  CUstream_st* stream = nullptr;
  /// Device memory, as much as the call's `*_scratch_bytes` says. Calls on one stream may share it.
  Buffer scratch;
  /// Where bad indices and offsets are recorded. Required.
  ErrorRecord errors;
};

namespace detail {

/// Each back end specializes this with its context type, through which the operations reach its
/// engines.
template <class Device>
struct ContextOf {
  static_assert(sizeof(Device) == 0,
                "pass cuembed::Cpu, or cuembed::Cuda from a file that nvcc compiles");
};

template <class Device>
using Context = typename ContextOf<Device>::type;

}  // namespace detail
}  // namespace cuembed

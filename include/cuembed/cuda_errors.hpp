/// How bad indices and offsets get from the GPU to the caller. Needs the CUDA runtime, not nvcc.
///
///     cuembed::CudaErrors errors;
///     cuembed::forward(cuembed::Cuda{stream, scratch, errors}, ...);
///     errors.synchronize(stream);  // throws if an index was bad
#pragma once

#include <atomic>
#include <cstdio>
#include <memory>
#include <string>

#include "cuembed/detail/cuda/runtime/status.hpp"

namespace cuembed {

/// Owns an `ErrorRecord` on the current device. Use one for each stream, and keep it until that
/// stream's work, and any graph captured with it, is done. It holds one fault at a time, and
/// prints one that nobody has collected when it is destroyed.
class CudaErrors {
 public:
  /// Allocates. It may be called while a graph is being captured.
  CudaErrors() {
    using detail::cuda::check;
    const detail::cuda::RelaxedCapture relaxed;
    void* memory = nullptr;
    check(cudaHostAlloc(&memory, sizeof(detail::PublishedFault), cudaHostAllocMapped),
          "to allocate an error record");
    published_.reset(new (memory) detail::PublishedFault{});
    check(cudaMalloc(&memory, sizeof(std::uint32_t)), "to allocate an error record");
    claim_.reset(static_cast<std::uint32_t*>(memory));

    // A stream of its own, since the default one may not be touched during a capture.
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "to create a stream");
    const std::unique_ptr<CUstream_st, Release<cudaStreamDestroy>> owned(stream);
    release_claim(stream);
    check(cudaStreamSynchronize(stream), "to clear an error record");
  }

  operator ErrorRecord() const { return {claim_.get(), published_.get()}; }

  /// Whether a fault has arrived. It reads host memory and never waits.
  bool pending() const { return *static_cast<volatile std::uint32_t*>(&published_->ready) != 0; }

  /// Throws the fault that has arrived, if any, with `remark` after its message, and makes room for
  /// the next one in the order of `stream`. It never waits. Do not call it during a capture.
  void throw_if_pending(cudaStream_t stream, const std::string& remark = {}) {
    if (!pending()) return;
    std::atomic_thread_fence(std::memory_order_acquire);
    const detail::PublishedFault found = *published_;
    published_->ready = 0;
    release_claim(stream);
    detail::throw_fault(found.operation, found.fault, remark);
  }

  /// Waits for `stream`, then throws its fault, if any.
  void synchronize(cudaStream_t stream) {
    detail::cuda::check(cudaStreamSynchronize(stream), "while waiting for a stream");
    throw_if_pending(stream);
  }

 private:
  template <auto release>
  struct Release {
    template <class T>
    void operator()(T* resource) const {
      static_cast<void>(release(resource));
    }
  };

  /// It runs after the claim has been freed, which waits for the device.
  struct ReleasePublished {
    void operator()(detail::PublishedFault* published) const {
      if (published->ready != 0) {
        std::fprintf(stderr, "cuembed: an error was never collected: %s: %s\n",
                     detail::name_of(published->operation),
                     detail::describe(published->operation, published->fault).c_str());
      }
      static_cast<void>(cudaFreeHost(published));
    }
  };

  void release_claim(cudaStream_t stream) {
    detail::cuda::check(cudaMemsetAsync(claim_.get(), 0, sizeof(std::uint32_t), stream),
                        "to clear an error record");
  }

  std::unique_ptr<detail::PublishedFault, ReleasePublished> published_;
  std::unique_ptr<std::uint32_t, Release<cudaFree>> claim_;
};

}  // namespace cuembed

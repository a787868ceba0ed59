// Writes into the shared memory of another block of the cluster. The receiver waits for a count of
// bytes, so neither side needs a fence.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

// Where this is 0, `KernelTraits::cluster_blocks` is 1.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
#define CUEMBED_HAS_MAILBOXES 1
#else
#define CUEMBED_HAS_MAILBOXES 0
#endif

namespace cuembed::detail::cuda {

class Mailbox {
 public:
  /// One thread opens it, and the whole cluster then meets at `announce` and `await_others`.
  __device__ void open() {
#if CUEMBED_HAS_MAILBOXES
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
                     in_shared(this))
                 : "memory");
#endif
  }

  __device__ static void announce() {
#if CUEMBED_HAS_MAILBOXES
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
  }

  __device__ static void await_others() {
#if CUEMBED_HAS_MAILBOXES
    asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
  }

  /// Writes `words` where `place` is in `block`, and counts them in that block's mailbox.
  __device__ __forceinline__ void send([[maybe_unused]] unsigned block,
                                       [[maybe_unused]] const uint2* place,
                                       [[maybe_unused]] uint2 words) const {
#if CUEMBED_HAS_MAILBOXES
    asm volatile(
        "{ .reg .u32 place, box;"
        "  mapa.shared::cluster.u32 place, %1, %0; mapa.shared::cluster.u32 box, %2, %0;"
        "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32"
        "  [place], {%3, %4}, [box]; }" ::"r"(block),
        "r"(in_shared(place)), "r"(in_shared(this)), "r"(words.x), "r"(words.y)
        : "memory");
#endif
  }

  /// Waits for delivery `number`, of `bytes`. Thread 0 must be among the callers.
  __device__ __forceinline__ void receive([[maybe_unused]] int number,
                                          [[maybe_unused]] unsigned bytes) {
#if CUEMBED_HAS_MAILBOXES
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(in_shared(this)),
                   "r"(bytes)
                   : "memory");
    }
    unsigned has_come = 0;
    while (has_come == 0) {
      asm volatile(
          "{ .reg .pred done; mbarrier.try_wait.parity.acquire.cluster.shared.b64 done, [%1], %2;"
          "  selp.u32 %0, 1, 0, done; }"
          : "=r"(has_come)
          : "r"(in_shared(this)), "r"(number % 2)
          : "memory");
    }
#endif
  }

  __device__ void close() {
#if CUEMBED_HAS_MAILBOXES
    asm volatile("mbarrier.inval.shared.b64 [%0];" ::"r"(in_shared(this)) : "memory");
#endif
  }

 private:
  __device__ static unsigned in_shared(const void* address) {
    return static_cast<unsigned>(__cvta_generic_to_shared(address));
  }

  [[maybe_unused]] std::uint64_t barrier_;
};

}  // namespace cuembed::detail::cuda

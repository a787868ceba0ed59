// A shared-memory barrier that counts bytes (PTX's mbarrier), for stores into the shared memory of
// another block of the cluster. The receiver waits until the bytes that it expects have arrived, so
// neither side needs a fence.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

// Where this is 0, `KernelTraits::cluster_blocks` is 1.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
#define CUEMBED_HAS_ASYNC_STORES 1
#else
#define CUEMBED_HAS_ASYNC_STORES 0
#endif

namespace cuembed::detail::cuda {

class TransactionBarrier {
 public:
  /// One thread initializes the barrier. Before any block stores to it, the whole cluster calls
  /// `arrive_cluster` and then `await_cluster`.
  __device__ void init() {
#if CUEMBED_HAS_ASYNC_STORES
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
                     shared_address(this))
                 : "memory");
#endif
  }

  __device__ static void arrive_cluster() {
#if CUEMBED_HAS_ASYNC_STORES
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
  }

  __device__ static void await_cluster() {
#if CUEMBED_HAS_ASYNC_STORES
    asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
  }

  /// Stores `words` in the shared memory of `block`, at the offset that `target` has in this
  /// block's, and counts their bytes on that block's copy of this barrier.
  __device__ __forceinline__ void store_async([[maybe_unused]] unsigned block,
                                              [[maybe_unused]] const uint2* target,
                                              [[maybe_unused]] uint2 words) const {
#if CUEMBED_HAS_ASYNC_STORES
    asm volatile(
        "{ .reg .u32 target, mbar;"
        "  mapa.shared::cluster.u32 target, %1, %0; mapa.shared::cluster.u32 mbar, %2, %0;"
        "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32"
        "  [target], {%3, %4}, [mbar]; }" ::"r"(block),
        "r"(shared_address(target)), "r"(shared_address(this)), "r"(words.x), "r"(words.y)
        : "memory");
#endif
  }

  /// Waits until `bytes` have arrived in the barrier's phase number `phase`. Thread 0 must be among
  /// the callers.
  __device__ __forceinline__ void wait([[maybe_unused]] int phase,
                                       [[maybe_unused]] unsigned bytes) {
#if CUEMBED_HAS_ASYNC_STORES
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                   "r"(bytes)
                   : "memory");
    }
    unsigned is_complete = 0;
    while (is_complete == 0) {
      asm volatile(
          "{ .reg .pred done; mbarrier.try_wait.parity.acquire.cluster.shared.b64 done, [%1], %2;"
          "  selp.u32 %0, 1, 0, done; }"
          : "=r"(is_complete)
          : "r"(shared_address(this)), "r"(phase % 2)
          : "memory");
    }
#endif
  }

  __device__ void invalidate() {
#if CUEMBED_HAS_ASYNC_STORES
    asm volatile("mbarrier.inval.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
#endif
  }

 private:
  __device__ static unsigned shared_address(const void* address) {
    return static_cast<unsigned>(__cvta_generic_to_shared(address));
  }

  [[maybe_unused]] std::uint64_t barrier_;
};

}  // namespace cuembed::detail::cuda

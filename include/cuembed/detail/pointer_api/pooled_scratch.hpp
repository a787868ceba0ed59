// Scratch memory for the pointer-style calls that take none from their caller.
#pragma once

#include <map>
#include <mutex>

#include "cuembed/detail/base/views.hpp"
#include "cuembed/detail/cuda/runtime/device_traits.hpp"

namespace cuembed::detail::pointer_api {

/// A pool of our own, so that it may keep its memory without changing the program's default pool.
inline cudaMemPool_t current_device_pool() {
  static std::mutex mutex;
  static std::map<int, cudaMemPool_t> pools;
  const int device = cuda::current_device();
  const std::lock_guard<std::mutex> lock(mutex);
  cudaMemPool_t& pool = pools[device];
  if (pool != nullptr) return pool;

  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = device;
  cuda::check(cudaMemPoolCreate(&pool, &properties), "to create a memory pool");
  std::uint64_t keep_all = UINT64_MAX;
  cuda::check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep_all),
              "to set up a memory pool");
  return pool;
}

/// A buffer that is allocated and freed in stream order.
class PooledScratch {
 public:
  PooledScratch(std::size_t bytes, cudaStream_t stream) : stream_(stream) {
    if (bytes == 0) return;
    const cuda::RelaxedCapture relaxed;
    cuda::check(cudaMallocFromPoolAsync(&buffer_.data, bytes, current_device_pool(), stream),
                "to allocate scratch");
    buffer_.bytes = bytes;
  }
  ~PooledScratch() {
    if (buffer_.data != nullptr) static_cast<void>(cudaFreeAsync(buffer_.data, stream_));
  }
  PooledScratch(const PooledScratch&) = delete;
  PooledScratch& operator=(const PooledScratch&) = delete;

  Buffer buffer() const { return buffer_; }

 private:
  cudaStream_t stream_;
  Buffer buffer_;
};

}  // namespace cuembed::detail::pointer_api

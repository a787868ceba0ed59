// Small host arrays reach the device as kernel arguments, which needs no wait and which a graph
// captures by value.
#pragma once

#include <algorithm>
#include <cstring>

#include "cuembed/detail/cuda/runtime/context.cuh"

namespace cuembed::detail::cuda {

template <int count>
struct Words {
  std::uint32_t values[count];
};

template <int capacity>
__global__ void upload_kernel(const __grid_constant__ Words<capacity> words, int count,
                              std::uint32_t* destination) {
  await_earlier_kernels();
  const std::int64_t i = grid_stride().first;
  if (i < count) destination[i] = words.values[i];
}

template <int capacity>
void upload_words(CudaContext& context, const void* source, std::int64_t count, void* destination) {
  constexpr int threads = 128;
  for (std::int64_t first = 0; first < count; first += capacity) {
    const auto size = static_cast<int>(std::min<std::int64_t>(count - first, capacity));
    Words<capacity> words{};
    std::memcpy(words.values, static_cast<const char*>(source) + first * 4, size * 4);
    launch(context, upload_kernel<capacity>, {ceil_div(size, threads), threads}, words, size,
           static_cast<std::uint32_t*>(destination) + first);
  }
}

template <class Values, class T>
void upload(CudaContext& context, const Values& values, T* destination) {
  static_assert(sizeof(T) % 4 == 0 && std::is_trivially_copyable_v<T>);
  // A kernel's arguments may take 4 kB, and from CUDA 12.1 on 32 kB.
  constexpr int few = 1000;
  constexpr int many = CUDART_VERSION >= 12010 ? 8000 : few;
  const auto count = static_cast<std::int64_t>(values.size() * sizeof(T) / 4);
  count <= few ? upload_words<few>(context, values.data(), count, destination)
               : upload_words<many>(context, values.data(), count, destination);
}

}  // namespace cuembed::detail::cuda

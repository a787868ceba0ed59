// Device memory for the examples. The library takes any, from whichever allocator you use.
#pragma once

#include <memory>
#include <vector>

#include "cuembed/cuda_errors.hpp"

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw cuembed::CudaError(cudaGetErrorString(status));
}

template <class T>
std::shared_ptr<T> allocate(std::size_t count) {
  T* memory = nullptr;
  check(cudaMalloc(&memory, count * sizeof(T)));
  return {memory, cudaFree};
}

template <class T>
std::shared_ptr<T> upload(const std::vector<T>& values) {
  auto memory = allocate<T>(values.size());
  check(cudaMemcpy(memory.get(), values.data(), values.size() * sizeof(T), cudaMemcpyDefault));
  return memory;
}

template <class T>
T download(const T* address) {
  T value;
  check(cudaMemcpy(&value, address, sizeof(T), cudaMemcpyDefault));
  return value;
}

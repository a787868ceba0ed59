// The memory and the clock of each device, under the same names. Memory lasts as long as its
// machine.
#pragma once

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "cuembed/cuembed.hpp"

#if CUEMBED_WITH_CUDA
#include "cuembed/cuda_errors.hpp"
#endif

class CpuMachine {
 public:
  static std::string name() { return "the CPU"; }
  static cuembed::Cpu device(std::size_t /*scratch_bytes*/) { return {}; }

  void* allocate(std::size_t bytes) {
    constexpr std::size_t line = 64;
    owned_.emplace_back(std::aligned_alloc(line, (bytes / line + 1) * line), std::free);
    if (owned_.back() == nullptr) {
      throw std::runtime_error("cannot allocate " + std::to_string(bytes) + " bytes");
    }
    return owned_.back().get();
  }

  static void copy(void* to, const void* from, std::size_t bytes) { std::memcpy(to, from, bytes); }
  static void fill(void* to, int byte, std::size_t bytes) { std::memset(to, byte, bytes); }

  template <class F>
  static double milliseconds(const F& work) {
    using Clock = std::chrono::steady_clock;
    const auto start = Clock::now();
    work();
    return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
  }

 private:
  std::vector<std::shared_ptr<void>> owned_;
};

#if CUEMBED_WITH_CUDA
/// All its work goes on the default stream.
class GpuMachine {
 public:
  /// Why there is no GPU to run on, or nothing.
  static std::string obstacle() {
    int count = 0;
    const cudaError_t status = cudaGetDeviceCount(&count);
    return status == cudaSuccess ? "" : cudaGetErrorString(status);
  }

  static std::string name() {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, 0), "to describe the GPU");
    return properties.name;
  }

  cuembed::Cuda device(std::size_t scratch_bytes) {
    return {nullptr, {allocate(scratch_bytes), scratch_bytes}, errors_};
  }

  void* allocate(std::size_t bytes) {
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes), ("to allocate " + std::to_string(bytes) + " bytes").c_str());
    owned_.emplace_back(memory, cudaFree);
    return memory;
  }

  static void copy(void* to, const void* from, std::size_t bytes) {
    check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), "to copy");
  }

  static void fill(void* to, int byte, std::size_t bytes) {
    check(cudaMemset(to, byte, bytes), "to fill");
  }

  template <class F>
  double milliseconds(const F& work) {
    check(cudaEventRecord(start_.get()), "to record an event");
    work();
    check(cudaEventRecord(stop_.get()), "to record an event");
    errors_.synchronize(nullptr);
    float elapsed = 0;
    check(cudaEventElapsedTime(&elapsed, start_.get(), stop_.get()), "to read a time");
    return elapsed;
  }

 private:
  static constexpr auto check = cuembed::detail::cuda::check;

  static std::shared_ptr<CUevent_st> make_event() {
    cudaEvent_t event = nullptr;
    check(cudaEventCreate(&event), "to create an event");
    return {event, cudaEventDestroy};
  }

  cuembed::CudaErrors errors_;
  std::shared_ptr<CUevent_st> start_ = make_event();
  std::shared_ptr<CUevent_st> stop_ = make_event();
  std::vector<std::shared_ptr<void>> owned_;
};
#endif

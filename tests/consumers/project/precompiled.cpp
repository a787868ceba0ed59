// Plain C++ that links cuembed::precompiled, and so gets the CUDA back end without nvcc.
#include <cuembed/cuembed.hpp>

#if !defined(CUEMBED_PRECOMPILED) || CUEMBED_WITH_CUDA != EXPECTS_CUDA
#error "cuembed::precompiled does not say what it holds"
#endif

#if CUEMBED_WITH_CUDA
#include <cuda_runtime.h>

#include <cuembed/cuda_errors.hpp>

/// Without a GPU, it shows only that the kernels and the CUDA runtime link.
bool scores_on_gpu() {
  float* numbers = nullptr;
  if (cudaMallocManaged(&numbers, 3 * sizeof(float)) != cudaSuccess) return true;
  numbers[0] = 6;
  numbers[1] = 7;
  cuembed::CudaErrors errors;
  cuembed::gemv(cuembed::Cuda{nullptr, {}, errors}, cuembed::Matrix<float>{numbers, 1, 1},
                numbers + 1, numbers + 2);
  errors.synchronize(nullptr);
  return numbers[2] == 42;
}
#endif

float pool(const float* rows, const cuembed::Bags& bags);

int main() {
#if CUEMBED_WITH_CUDA
  if (!scores_on_gpu()) return 1;
#endif
  const float rows[] = {1, 20, 300};
  const int indices[] = {2, 0};
  return pool(rows, cuembed::FixedBags{indices, 1, 2}) == 301 ? 0 : 1;
}

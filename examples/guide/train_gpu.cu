// train_gpu.cu
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <vector>

#include "cuembed/cuembed.hpp"

void check(cudaError_t status) {
  if (status != cudaSuccess) throw cuembed::CudaError(cudaGetErrorString(status));
}

// The copy lasts until the program ends. Your own program would use its allocator here.
template <class T>
T* upload(const std::vector<T>& values) {
  T* copy = nullptr;
  check(cudaMalloc(&copy, values.size() * sizeof(T)));
  check(cudaMemcpy(copy, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
  return copy;
}

int main() try {
  constexpr int num_rows = 1000, width = 16, batch = 2, nnz = 3;
  float* rows = upload(std::vector<float>(num_rows * width, 1));
  float* sums = upload(std::vector<float>(batch * width));
  const cuembed::Matrix<float> table{rows, num_rows, width};
  const cuembed::Matrix<float> out{sums, batch, width};
  const cuembed::CsrBags bags{upload<int>({7, 42, 500}), nnz, upload<int>({0, 2, 3}), batch};
  const cuembed::Mode mode = cuembed::Mode::sum;
  const cuembed::Optimizer<cuembed::Sgd> sgd{
      {}, /*state=*/nullptr, upload<double>({0.25}), upload<std::int64_t>({0})};

  const std::size_t storage_bytes = cuembed::transposed_bytes(bags, mode);
  const std::size_t scratch_bytes =
      std::max(cuembed::forward_and_transpose_scratch_bytes(table, bags, mode),
               cuembed::step_scratch_bytes(table, out, nnz));
  char* storage = upload(std::vector<char>(storage_bytes));
  char* scratch = upload(std::vector<char>(scratch_bytes));
  cuembed::CudaErrors errors;
  const cuembed::Cuda gpu{cudaStreamPerThread, {scratch, scratch_bytes}, errors};

  for (int i = 0; i < 3; ++i) {
    const cuembed::Transposed t =
        cuembed::forward_and_transpose(gpu, table, bags, mode, out, {storage, storage_bytes});
    cuembed::step(gpu, sgd, table, /*grad_output=*/out, t);
  }
  errors.synchronize(gpu.stream);  // This waits, and throws if an index was bad.

  float sum = 0;
  check(cudaMemcpy(&sum, sums, sizeof(float), cudaMemcpyDeviceToHost));
  std::printf("step 2: the first bag sums to %g\n", sum);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

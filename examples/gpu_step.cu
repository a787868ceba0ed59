// Forward, transpose and a full backward of a half-precision table, on the GPU.
#include <cuda_fp16.h>

#include <algorithm>
#include <cstdio>
#include <vector>

#include "cuembed/cuembed.hpp"
#include "device_memory.cuh"

int main() try {
  constexpr int num_rows = 1000, width = 64, batch = 32, hotness = 4;
  const auto rows = upload(std::vector<__half>(num_rows * width, __float2half(0.5F)));
  std::vector<int> host_indices(batch * hotness);
  for (int i = 0; i < batch * hotness; ++i) host_indices[i] = i % 8;
  const auto indices = upload(host_indices);
  const auto sums = allocate<__half>(batch * width);
  const auto gradient = allocate<float>(num_rows * width);

  const cuembed::Matrix<__half> table{rows.get(), num_rows, width};
  const cuembed::Matrix<__half> out{sums.get(), batch, width};
  const cuembed::Matrix<__half> grad_output = out;
  const cuembed::Matrix<float> grad{gradient.get(), num_rows, width};
  const cuembed::FixedBags bags{indices.get(), batch, hotness};
  const cuembed::Mode mode = cuembed::Mode::sum;
  const cudaStream_t stream = cudaStreamPerThread;

  const std::size_t scratch_bytes =
      std::max(cuembed::forward_and_transpose_scratch_bytes(table, bags, mode),
               cuembed::backward_scratch_bytes(grad_output, bags.nnz()));
  const std::size_t storage_bytes = cuembed::transposed_bytes(bags, mode);
  const auto scratch = allocate<char>(scratch_bytes);
  const auto storage = allocate<char>(storage_bytes);
  cuembed::CudaErrors errors;
  const cuembed::Cuda gpu{stream, {scratch.get(), scratch_bytes}, errors};

  const cuembed::Transposed t =
      cuembed::forward_and_transpose(gpu, table, bags, mode, out, {storage.get(), storage_bytes});
  cuembed::backward(gpu, grad_output, t, grad);
  errors.synchronize(stream);  // waits, and throws if an index was bad

  std::printf("row 7 gets %g, row 8 gets %g\n", download(grad.row(7)), download(grad.row(8)));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

// The pointer-style API behind a C interface, for pointer_api.py. It uses nothing else, so it
// compiles against any library that has that API.
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "cuembed/include/embedding_lookup.cuh"
#include "cuembed/include/index_transforms.cuh"

/// `Problem` in pointer_api.py has the same fields.
struct Problem {
  void* table;
  void* indices;
  int* offsets;  // null for a fixed hotness
  void* weights;
  void* out;
  void* bag_ids;
  void* sorted_indices;
  void* sorted_bag_ids;
  void* sorted_weights;
  void* slots;
  void* grad_output;
  void* grad_values;
  void* grad_rows;
  char* work;
  cudaStream_t stream;
  std::size_t work_bytes;
  int width;
  int batch;
  int hotness;
  int nnz;
  int distinct_rows;
  int is_half;
  int is_64_bit;
};

enum Stage { size_work = 1, forward = 2, transpose = 4, backward = 8 };

namespace {

template <class T, class Index>
void run_typed(Problem& p, int stages) {
  const auto floats = [](void* array) { return static_cast<T*>(array); };
  const auto integers = [](void* array) { return static_cast<Index*>(array); };
  const auto sort = [&](char* work, std::size_t bytes) {
    cuembed::Transpose<Index, T>(integers(p.bag_ids), integers(p.indices), floats(p.weights), p.nnz,
                                 integers(p.sorted_indices), integers(p.sorted_bag_ids),
                                 floats(p.sorted_weights), work, &bytes, p.stream);
    return bytes;
  };
  const auto number_runs = [&](char* work, std::size_t bytes) {
    cuembed::ComputeCompressedGradIndices<Index>(integers(p.sorted_indices), p.nnz,
                                                 integers(p.slots), work, &bytes, p.stream);
    return bytes;
  };

  if (stages & size_work) p.work_bytes = std::max(sort(nullptr, 0), number_runs(nullptr, 0));
  if (stages & forward) {
    cuembed::EmbeddingForward<T, T, Index, int, false>(
        floats(p.table), p.width, integers(p.indices), p.offsets, floats(p.weights), p.batch,
        p.hotness, cuembed::CombineMode::kSum, floats(p.out), p.stream);
  }
  if (stages & transpose) {
    if (p.offsets != nullptr) {
      cuembed::ExtractRowIdsFromCSR<Index, int>(p.offsets, p.batch, integers(p.bag_ids), p.stream);
    } else {
      cuembed::ExtractRowIdsFromFixed<Index>(p.batch, p.hotness, integers(p.bag_ids), p.stream);
    }
    sort(p.work, p.work_bytes);
    number_runs(p.work, p.work_bytes);
  }
  if (stages & backward) {
    cuembed::EmbeddingBackward<T, Index>(
        floats(p.grad_output), p.width, p.distinct_rows, p.nnz, integers(p.sorted_indices),
        integers(p.sorted_bag_ids), integers(p.slots), floats(p.sorted_weights),
        /*skip_grad_init=*/false, floats(p.grad_values), integers(p.grad_rows), p.stream);
  }
}

template <class T>
void run_with_elements(Problem& p, int stages) {
  p.is_64_bit ? run_typed<T, std::int64_t>(p, stages) : run_typed<T, std::int32_t>(p, stages);
}

}  // namespace

/// Queues the stages whose bits are set. Returns null, or what went wrong.
extern "C" __attribute__((visibility("default"))) const char* run_stages(Problem* p, int stages) {
  static std::string message;
  try {
    p->is_half ? run_with_elements<__half>(*p, stages) : run_with_elements<float>(*p, stages);
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

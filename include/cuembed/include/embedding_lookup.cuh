/// Forward and backward of the pointer-style API, for programs written for NVIDIA's cuEmbed.
///
/// All pointers are device memory. The calls queue their work on `stream`, never wait, and can be
/// captured in a graph. Bad arguments throw `std::invalid_argument`, and a failure of CUDA throws
/// `CudaError`. They are told no row count, so they cannot check an index's upper bound.
#pragma once

#include "cuembed/detail/pointer_api/backward.cuh"
#include "cuembed/detail/pointer_api/forward.cuh"
#include "cuembed/include/embedding_lookup_types.cuh"

namespace cuembed {

/// Pools rows of `params` into `ret`, which is `batch_size` x `embed_width`, or for `kConcat` has a
/// row for each index. Give either `num_hots`, or `batch_size + 1` `offsets` and a `num_hots` of 0.
/// `weights` may be null. `fp16_math` sums a 16-bit table in its own type.
template <class InputT, class OutputT, class IndexT, class OffsetT, bool fp16_math = false>
void EmbeddingForward(const InputT* params, int embed_width, const IndexT* indices,
                      const OffsetT* offsets, const GetElemT<InputT>* weights, int batch_size,
                      int num_hots, CombineMode mode, OutputT* ret, cudaStream_t stream = nullptr) {
  namespace api = detail::pointer_api;
  using T = detail::Element<InputT>;
  const detail::Lookups lookups = api::make_lookups(api::integers(indices), api::integers(offsets),
                                                    weights, batch_size, num_hots, mode);
  api::forward<std::conditional_t<fp16_math, T, detail::Wide<T>>>(
      detail::as_input(Matrix<const InputT>{params, 1, embed_width}), lookups,
      mode == CombineMode::kMean ? Mode::mean : Mode::sum,
      Matrix<OutputT>{ret, lookups.batch, embed_width}, stream);
}

/// Sums rows of `grad_y` into `grad_embedding`, from what `Transpose` gave: equal indices must be
/// adjacent. With `transpose_remapped_indices` the gradient is compressed, and `inverse_mapping`
/// gets the index of each of its rows. Rows that no entry names become zeros, unless
/// `skip_grad_init` is set. `transpose_weights` may be null.
template <class GradT, class IndexT>
void EmbeddingBackward(const GradT* grad_y, int embed_width, int num_grad_embedding_rows, int nnz,
                       const IndexT* transpose_indices, const IndexT* transpose_sample_ids,
                       const IndexT* transpose_remapped_indices, const GradT* transpose_weights,
                       bool skip_grad_init, GradT* grad_embedding, IndexT* inverse_mapping,
                       cudaStream_t stream = nullptr) {
  namespace api = detail::pointer_api;
  const api::SortedItems items{api::integers(transpose_indices),
                               api::integers(transpose_sample_ids),
                               api::integers(transpose_remapped_indices),
                               transpose_weights,
                               nnz,
                               Matrix<GradT>{grad_embedding, num_grad_embedding_rows, embed_width},
                               api::integers(inverse_mapping),
                               !skip_grad_init};
  api::backward(detail::as_input(Matrix<const GradT>{grad_y, nnz > 0 ? 1 : 0, embed_width}), items,
                stream);
}

}  // namespace cuembed

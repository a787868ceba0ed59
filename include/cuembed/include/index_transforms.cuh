/// What prepares `EmbeddingBackward`'s inputs, for programs written for NVIDIA's cuEmbed.
/// Streams and errors are as in embedding_lookup.cuh.
///
/// A call with `work` does nothing if that is null, but puts the bytes it needs in `*lwork`.
#pragma once

#include "cuembed/detail/pointer_api/bag_ids.cuh"
#include "cuembed/detail/pointer_api/number_runs.cuh"
#include "cuembed/detail/pointer_api/transpose.cuh"
#include "cuembed/include/embedding_lookup_types.cuh"

namespace cuembed {

/// The bag of each of `batch_size * num_hots` positions.
template <class IndexT>
void ExtractRowIdsFromFixed(int batch_size, int num_hots, IndexT* row_ids,
                            cudaStream_t stream = nullptr) {
  namespace api = detail::pointer_api;
  api::write_bag_ids(nullptr, batch_size, num_hots, api::integers(row_ids), stream);
}

/// The bag of each position from `offsets[0]` up to `offsets[batch_size]`, stored at that position.
template <class IndexT, class OffsetT>
void ExtractRowIdsFromCSR(const OffsetT* offsets, int batch_size, IndexT* row_ids,
                          cudaStream_t stream = nullptr) {
  namespace api = detail::pointer_api;
  detail::require(offsets != nullptr || batch_size == 0, detail::Operation::transpose,
                  "offsets is null");
  api::write_bag_ids(api::integers(offsets), batch_size, 0, api::integers(row_ids), stream);
}

/// 0, 1, 2, ...
template <class IndexT>
void ExtractRowIdsForConcat(int nnz, IndexT* row_ids, cudaStream_t stream = nullptr) {
  ExtractRowIdsFromFixed(nnz, 1, row_ids, stream);
}

/// Sorts the entries by `cols`, their table indices, keeping the order of equal ones.
/// `transpose_rows` gets the sorted indices, and `transpose_cols` their `rows`, the bag ids.
/// `weights` may be null.
template <class IndexT, class WeightT>
void Transpose(const IndexT* rows, const IndexT* cols, const WeightT* weights, int nnz,
               IndexT* transpose_rows, IndexT* transpose_cols, WeightT* transpose_weights,
               char* work, std::size_t* lwork, cudaStream_t stream = nullptr) {
  namespace api = detail::pointer_api;
  api::transpose<WeightT>(
      {api::integers(cols), api::integers(rows), weights},
      {api::integers(transpose_rows), api::integers(transpose_cols), transpose_weights}, nnz,
      std::is_signed_v<IndexT>, {work, lwork}, stream);
}

/// The number of each position's run of equal indices: 3 3 9 gives 0 0 1.
template <class IndexT>
void ComputeCompressedGradIndices(const IndexT* indices, int nnz, IndexT* remapped_indices,
                                  char* work, std::size_t* lwork, cudaStream_t stream = nullptr) {
  namespace api = detail::pointer_api;
  api::number_runs(api::integers(indices), nnz, api::integers(remapped_indices), {work, lwork},
                   stream);
}

}  // namespace cuembed

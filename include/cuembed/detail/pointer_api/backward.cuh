// The pointer-style `EmbeddingBackward`: the gather-reduce on entries that the caller has sorted.
#pragma once

#include "cuembed/detail/base/checks.hpp"
#include "cuembed/detail/cuda/copy/row_copy.cuh"
#include "cuembed/detail/cuda/reduce/gather_reduce.cuh"
#include "cuembed/detail/pointer_api/arguments.hpp"
#include "cuembed/detail/pointer_api/pooled_scratch.hpp"

namespace cuembed::detail::pointer_api {

/// A caller's sorted entries, as an item stream (cuda/reduce/chunks/item_streams.cuh). An entry
/// whose row is outside `grad` is skipped.
struct SortedItems {
  using Cursor = cuda::EntryCursor;

  InIntegers indices;
  InIntegers bags;
  InIntegers slots;  // null for the full gradient
  InFloats weights;
  std::int32_t nnz;
  OutMatrix grad;
  OutIntegers slot_indices;
  bool clears;

  __device__ std::uint32_t size() const { return nnz; }
  __device__ Cursor seek(cuda::Chunk chunk, cuda::LaneGroups groups, int slice) const {
    return Cursor::of(chunk, size(), groups, slice == 0 && slots && slot_indices);
  }

  template <class Weight>
  __device__ __forceinline__ cuda::LaneItems<Weight> read(Cursor& cursor) const {
    cuda::LaneItems<Weight> items;
    items.count = cursor.count();
    items.position = cuda::consecutive_positions(cursor.next, items.count);
    cursor.next += items.count;
    cuda::LanePositions following;
    CUEMBED_UNROLL
    for (int j = 0; j < cuda::lane_items; ++j) {
      const std::int32_t entry = items.position[j];
      following[j] = entry >= 0 && entry + 1 < nnz ? entry + 1 : -1;
    }
    // The arrays have one integer type, so a single branch on it keeps all their loads in flight
    // together.
    const auto read_all = [&](auto type) {
      using Index = typename decltype(type)::type;
      const auto at = [](InIntegers array, const cuda::LanePositions& entries) {
        return cuda::gather_typed<Index, Index>(array.data, entries);
      };
      const auto rows = at(slots ? slots : indices, items.position);
      const auto next_rows = at(slots ? slots : indices, following);
      const auto ids = at(bags, items.position);
      const auto named = cursor.names_rows ? at(indices, items.position) : rows;
      items.weight = cuda::gather_weights<Weight>(weights, items.position);
      CUEMBED_UNROLL
      for (int j = 0; j < cuda::lane_items; ++j) {
        const bool counts = items.position[j] >= 0 && rows[j] >= 0 && rows[j] < grad.rows;
        items.id[j] = counts ? ids[j] : -1;
        if (!counts || (following[j] >= 0 && rows[j] == next_rows[j])) continue;
        items.ends[j] = static_cast<std::uint32_t>(rows[j]);
        if (cursor.names_rows) static_cast<Index*>(slot_indices.data)[rows[j]] = named[j];
      }
    };
    indices.is_64_bit ? read_all(Type<std::int64_t>{}) : read_all(Type<std::int32_t>{});
    return items;
  }

  /// Zeroes the rest of a compressed gradient. Slots are numbered without gaps, so only those after
  /// the last are unwritten.
  __device__ void finish(cuda::GridStride threads) const {
    if (!clears || !slots) return;
    const std::int64_t used = slots[nnz - 1] + 1;
    if (used >= 0 && used < grad.rows) cuda::zero_rows_from(grad, used, threads);
  }
};

template <class T>
void backward(Matrix<const T> grad_output, const SortedItems& items, cudaStream_t stream) {
  constexpr Operation operation = Operation::backward;
  check_count(operation, "nnz", items.nnz);
  check_input(operation, "grad_y", grad_output);
  check_input(operation, "grad_embedding", items.grad);
  require((items.indices && items.bags) || items.nnz == 0, operation,
          "transpose_indices or transpose_sample_ids is null");

  const PooledScratch scratch(cuda::runs_scratch(grad_output, items.nnz), stream);
  cuda::CudaContext context(stream, scratch.buffer(), {{}, operation});
  if (items.clears && (!items.slots || items.nnz == 0)) zero_rows(context, items.grad);
  if (items.nnz == 0) return;
  cuda::reduce_runs<Sum<Wide<T>>>(context, items, items.nnz,
                                  items.clears && items.slots ? items.grad.rows : 0,
                                  MatrixRows<T>{grad_output}, StoreSum{items.grad});
}

}  // namespace cuembed::detail::pointer_api

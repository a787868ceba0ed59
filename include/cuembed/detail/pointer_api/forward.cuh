// The pointer-style `EmbeddingForward`: its checks, and its call of the gather-reduce.
#pragma once

#include "cuembed/detail/base/checks.hpp"
#include "cuembed/detail/cuda/copy/row_copy.cuh"
#include "cuembed/detail/cuda/reduce/gather_reduce.cuh"
#include "cuembed/detail/ops/pooling.hpp"
#include "cuembed/detail/pointer_api/arguments.hpp"
#include "cuembed/detail/pointer_api/combine_mode.hpp"
#include "cuembed/detail/pointer_api/pooled_scratch.hpp"

namespace cuembed::detail::pointer_api {

inline Lookups make_lookups(InIntegers indices, InIntegers offsets, InFloats weights, int batch,
                            int hotness, CombineMode mode) {
  constexpr Operation operation = Operation::forward;
  const bool is_concat = mode == CombineMode::kConcat;
  require(is_concat || mode == CombineMode::kSum || mode == CombineMode::kMean, operation,
          "mode is ", static_cast<int>(mode), ", expected kSum, kMean or kConcat");
  require(offsets ? hotness == 0 : hotness > 0, operation, "num_hots is ", hotness,
          offsets ? ", expected 0 with offsets" : ", expected 1 or more without offsets");
  require(!is_concat || !offsets, operation, "kConcat pools nothing, so it takes no offsets");
  require(!is_concat || !weights, operation, "kConcat takes no weights");
  // CSR bags may all be empty.
  require(indices || offsets || batch == 0, operation, "indices is null");

  Lookups lookups = bag_layout(operation, offsets, batch, hotness);
  if (is_concat) lookups = bag_layout(operation, nullptr, lookups.nnz, 1);
  if (!indices) lookups.nnz = 0;
  lookups.indices = indices;
  lookups.weights = weights;
  return lookups;
}

template <class Acc, class T>
void forward(Matrix<const T> table, const Lookups& lookups, Mode mode, OutMatrix out,
             cudaStream_t stream) {
  constexpr Operation operation = Operation::forward;
  check_input(operation, "ret", out);
  if (lookups.batch == 0) return;
  check_input(operation, "params", table);
  Arena needed;
  cuda::count_pooling(needed, lookups, mode, cuda::checked_row_shape(operation, table));
  const PooledScratch scratch(needed.bytes_needed(), stream);
  cuda::CudaContext context(stream, scratch.buffer(), {{}, operation});
  if (mode == Mode::mean) {
    pool_lone_table<MatrixRows<T>, true>(context, lookups, table, SumAndTotal<Acc>{},
                                         StoreMean{out});
  } else {
    pool_lone_table<MatrixRows<T>, true>(context, lookups, table, Sum<Acc>{}, StoreSum{out});
  }
}

}  // namespace cuembed::detail::pointer_api

#pragma once

#include "cuembed/detail/base/checks.hpp"
#include "cuembed/detail/cpu/score/gemv.hpp"
#include "cuembed/detail/ops/backends.hpp"
#include "cuembed/detail/ops/declarations.hpp"

#if defined(__CUDACC__)
#include "cuembed/detail/cuda/score/gemv.cuh"
#endif

namespace cuembed::detail {

/// Returns `out` as a column.
template <class Ctx, class Table>
OutMatrix checked_product(const Table& matrix, ProductShape shape, InFloats vector, OutFloats out) {
  constexpr Operation operation = Operation::gemv;
  if (!shape.is_empty()) check_table(operation, "matrix", matrix, Ctx::on_gpu);
  const InMatrix factors{vector.data, vector.dtype, shape.length, 1, 1};
  const OutMatrix results{out.data, out.dtype, shape.results, 1, 1};
  check_input(operation, "vector", factors);
  check_input(operation, "out", results);
  check_apart(operation, region("out", out, shape.results), region("matrix", matrix));
  check_apart(operation, region("out", out, shape.results), region("vector", vector, shape.length));
  return results;
}

template <class Device, class T>
void run_gemv(const Device& device, Matrix<const T> matrix, bool transposed, InFloats vector,
              OutFloats out) {
  const ProductShape shape = product_shape(matrix, transposed);
  const OutMatrix results = checked_product<Context<Device>>(matrix, shape, vector, out);
  Context<Device> context(device, Operation::gemv);
  if (shape.is_empty()) return zero_rows(context, results);
  const StreamedRows<T> source{{matrix}};
  transposed ? score_columns(context, source, vector, out)
             : score_rows(context, source, vector, out);
}

}  // namespace cuembed::detail

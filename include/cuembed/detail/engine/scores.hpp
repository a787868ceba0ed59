// The row reduce's job for a matrix-vector product.
#pragma once

#include "cuembed/detail/engine/row_jobs.hpp"

namespace cuembed::detail {

struct ProductShape {
  std::int64_t results;
  /// The length of the vector.
  std::int64_t length;
  int element_bytes;

  bool is_empty() const { return results == 0 || length == 0; }
};

inline ProductShape product_shape(InMatrix matrix, bool transposed) {
  check_dtype(Operation::gemv, "matrix", matrix.dtype);
  const ProductShape shape{transposed ? matrix.width : matrix.rows,
                           transposed ? matrix.rows : matrix.width, size_of(matrix.dtype)};
  require(matrix.rows >= 0 && matrix.width >= 0 && matrix.width <= 1 << 30, Operation::gemv,
          "matrix has ", matrix.rows, " rows of ", matrix.width,
          " adjacent elements, expected 0 or more of 0 to 2^30");
  require(shape.length <= 1 << 30, Operation::gemv, "vector has ", shape.length,
          " elements, expected at most 2^30");
  return shape;
}

/// A source for a matrix that is read once. On the GPU its 16-byte loads bypass L1, which leaves L1
/// to the vector and gains 3 to 4% on a large matrix.
template <class T>
struct StreamedRows : MatrixRows<T> {
  template <int N>
  CUEMBED_HD vec<T, N> read(const T* row, int column) const {
#if defined(__CUDA_ARCH__)
    if constexpr (N * sizeof(T) == 16) {
      uint4 words;
      asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                   : "l"(row + column));
      return bit_cast<vec<T, N>>(words);
    } else
#endif
    {
      return MatrixRows<T>::template read<N>(row, column);
    }
  }
};

/// Each row of a source, as in sources.hpp, times a vector of `Factor`s.
template <class Source, class Factor>
struct RowScores {
  using Element = typename Source::Element;
  using Acc = Wide<Element>;
  using Operands = typename Source::Row;

  Source source;
  /// Holds the columns from `first_column` on.
  const Factor* vector;
  int first_column;

  CUEMBED_HD RowScores(const Source& rows, const Factor* factors, int first)
      : source(rows), vector(factors), first_column(first) {}

  template <int N>
  CUEMBED_HD auto load(Operands row, int column) const {
    return source.template read<N>(row, column);
  }

  template <class Math, int N>
  CUEMBED_HD vec<Acc, N> factors(Operands /*row*/, int column) const {
    return Math::template cast<Acc>(cuembed::load<N>(vector + (column - first_column)));
  }
};

}  // namespace cuembed::detail

// Where the gather-reduce engine reads its rows.
//
// `locate` turns an entry into a small `Row` handle, once, and `load<N>` reads N columns of it.
// `absent()` is the handle of no row, and loads as zeros without touching memory.
// `read<N>` saves that test. It takes a located row, or a `stand_in` for an absent one, which
// reads `zeros` as its columns from `first_column` on.
// `access_width()` is the largest N that the source's addresses are aligned for on the GPU.
// `address` is for prefetching.
#pragma once

#include <cstdint>

#include "cuembed/core/views.hpp"

namespace cuembed::detail {

/// The largest N, a power of two up to 16, for which every row is whole, aligned `vec<T, N>`s.
inline int access_width(InMatrix m) {
  const auto size = static_cast<std::size_t>(size_of(m.dtype));
  const auto address = reinterpret_cast<std::uintptr_t>(m.data);
  const std::size_t bytes = widest_access(address | (static_cast<std::size_t>(m.stride) * size));
  const auto width = static_cast<std::size_t>(m.width);
  return static_cast<int>(widest_access(bytes == 16 ? width : width | (bytes / size)));
}

/// N columns of a matrix whose type is known only at run time.
template <class As, int N, class Math, class Void>
CUEMBED_HD vec<As, N> load_as(const UntypedMatrix<Void>& m, std::int64_t row, int column) {
  return with_dtype(m.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    return Math::template cast<As>(load<N>(m.template as<T>().row(row) + column));
  });
}

/// The rows of a matrix: a table in forward, the output gradient in backward.
template <class T>
struct MatrixRows {
  using Element = T;
  using Row = const T*;

  Matrix<const T> matrix;

  std::int64_t rows() const { return matrix.rows; }
  int width() const { return static_cast<int>(matrix.width); }
  int access_width() const { return detail::access_width(matrix); }

  CUEMBED_HD Row locate(std::int64_t id, std::int32_t /*position*/) const { return matrix.row(id); }
  CUEMBED_HD static Row absent() { return nullptr; }
  const void* address(Row row) const { return row; }

  template <int N>
  CUEMBED_HD vec<T, N> load(Row row, int column) const {
    if (row == absent()) return {};
    return read<N>(row, column);
  }

  CUEMBED_HD static Row stand_in(const void* zeros, int first_column) {
    return static_cast<Row>(zeros) - first_column;
  }

  template <int N>
  CUEMBED_HD vec<T, N> read(Row row, int column) const {
    return load_input<N>(row + static_cast<std::uint32_t>(column));
  }
};

/// The output gradient of a maximum: an entry sees only the columns that it won.
template <class T>
struct WonColumns {
  using Element = T;
  struct alignas(8) Row {
    std::int32_t bag;
    std::int32_t position;
  };

  Matrix<const T> gradient;
  const std::int32_t* winners;

  std::int64_t rows() const { return gradient.rows; }
  int width() const { return static_cast<int>(gradient.width); }
  int access_width() const { return detail::access_width(gradient); }

  CUEMBED_HD Row locate(std::int64_t bag, std::int32_t position) const {
    return {static_cast<std::int32_t>(bag), position};
  }
  CUEMBED_HD static Row absent() { return {-1, -1}; }
  const void* address(Row row) const { return gradient.row(row.bag); }

  template <int N>
  CUEMBED_HD vec<T, N> load(Row row, int column) const {
    if (row.bag < 0) return {};
    vec<T, N> values = load_input<N>(gradient.row(row.bag) + column);
    const auto won_by = load_input<N>(winners + row.bag * gradient.width + column);
    CUEMBED_UNROLL
    for (int i = 0; i < N; ++i) values[i] = won_by[i] == row.position ? values[i] : T{};
    return values;
  }

  CUEMBED_HD static Row stand_in(const void* /*zeros*/, int /*first_column*/) { return absent(); }

  template <int N>
  CUEMBED_HD vec<T, N> read(Row row, int column) const {
    return load<N>(row, column);
  }
};

/// One number for each position, as rows of width 1. Without `values` they are all zero.
struct PositionValues : MatrixRows<double> {
  explicit PositionValues(const double* values) : MatrixRows<double>{{values, 0, 1, 1}} {}

  CUEMBED_HD Row locate(std::int64_t /*id*/, std::int32_t position) const {
    return matrix.data != nullptr ? matrix.row(position) : absent();
  }

  template <int N>
  CUEMBED_HD vec<double, N> read(Row row, int column) const {
    return load<N>(row, column);
  }
};

}  // namespace cuembed::detail

// A source says where the gather-reduce engine reads its rows. It is a small struct that kernels
// take by value.
//
//   locate(id, position)      makes a small `Row` handle, once for each entry
//   stand_in(zeros, column)   makes the handle of an absent entry, which reads `zeros` as its
//                             columns from `column` on
//   read<N>(row, column)      returns N columns, as a `vec` or as a type with its own `widened` and
//                             `weighted_sum`
//   rows(), width()           give its shape, and `row_bytes()` the size of a row
//   access_width()            is the largest N that the addresses are aligned for on the GPU
//   address(row, column)      is what the CPU prefetches
#pragma once

#include <cstdint>

#include "cuembed/detail/base/divisor.hpp"

namespace cuembed::detail {

/// The largest N, a power of two up to 16, for which every row consists of aligned `vec<T, N>`s.
inline int access_width(InMatrix m) {
  const auto size = static_cast<std::size_t>(size_of(m.dtype));
  const auto address = reinterpret_cast<std::uintptr_t>(m.data);
  const std::size_t bytes = widest_access(address | (static_cast<std::size_t>(m.stride) * size));
  const auto width = static_cast<std::size_t>(m.width);
  return static_cast<int>(widest_access(bytes == 16 ? width : width | (bytes / size)));
}

/// Loads N columns of a matrix whose type is known only at run time.
template <class As, int N, class Math, class Void>
CUEMBED_HD vec<As, N> load_as(const UntypedMatrix<Void>& m, std::int64_t row, int column) {
  return with_dtype(m.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    return Math::template cast<As>(load<N>(m.template as<T>().row(row) + column));
  });
}

template <class Source>
inline constexpr bool is_quantized = false;

/// The type that sums run in under `Sums::table_type`.
template <class Source>
using NarrowSum = std::conditional_t<is_quantized<Source>, float, typename Source::Element>;

/// The rows of a matrix.
template <class T>
struct MatrixRows {
  using Element = T;
  using Stored = T;
  using Row = const T*;
  static constexpr int column_bits = 8 * sizeof(T);

  Matrix<const T> matrix;

  std::int64_t rows() const { return matrix.rows; }
  CUEMBED_HD int width() const { return static_cast<int>(matrix.width); }
  std::int64_t row_bytes() const { return matrix.width * std::int64_t{sizeof(T)}; }
  int access_width() const { return detail::access_width(matrix); }

  CUEMBED_HD Row locate(std::int64_t id, std::int32_t /*position*/) const { return matrix.row(id); }
  CUEMBED_HD static Row absent() { return nullptr; }
  CUEMBED_HD static Row address(Row row, int column = 0) { return row + column; }

  /// As `read`, but it also takes `absent()`, for which it gives zeros.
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

struct FeatureInfo {
  /// -1 for bags that a batch has but the set does not look up.
  std::int32_t table;
  /// Where its result starts in a row of the output.
  std::int32_t column;
  /// The same in a matrix whose gaps keep every feature aligned, as the winners' do.
  std::int32_t padded_column;
  /// Its position among the output's features, by which errors name it.
  std::int32_t number;
  Mode mode;
};

/// Finds a bag's result in the output. Without `features`, each bag has a row to itself.
struct FeatureMap {
  struct Result {
    std::uint32_t row;
    std::int32_t column;
    std::int32_t padded_column;
    bool may_be_max;
  };

  const FeatureInfo* features = nullptr;
  Divisor batch = Divisor(1);

  CUEMBED_HD Result find(std::uint32_t bag) const {
    if (features == nullptr) return {bag, 0, 0, true};
    const std::uint32_t number = batch.divide(bag);
    const FeatureInfo& feature = features[number];
    return {bag - number * batch.value(), feature.column, feature.padded_column,
            feature.mode == Mode::max};
  }
};

/// The source of backward: an entry reads the output gradient of its bag.
template <class T>
struct GradientRows : MatrixRows<T> {
  FeatureMap map;

  CUEMBED_HD const T* locate(std::int64_t bag, std::int32_t /*position*/) const {
    const FeatureMap::Result result = map.find(static_cast<std::uint32_t>(bag));
    return this->matrix.row(result.row) + result.column;
  }

  CUEMBED_HD GradientRows with_width(std::int64_t width) const {
    GradientRows narrower = *this;
    narrower.matrix.width = width;
    return narrower;
  }
};

/// The source of backward if some bags were pooled by max. An entry of such a bag gets the gradient
/// of only the columns in which it was the maximum.
template <class T>
struct WonColumns {
  using Element = T;
  static constexpr int column_bits = 8 * sizeof(T);
  struct alignas(8) Row {
    std::int32_t bag;
    std::int32_t position;
  };

  GradientRows<T> gradient;
  const std::int32_t* winners;
  std::int64_t winners_stride;

  std::int64_t rows() const { return gradient.rows(); }
  CUEMBED_HD int width() const { return gradient.width(); }
  std::int64_t row_bytes() const { return gradient.row_bytes(); }
  int access_width() const { return gradient.access_width(); }

  CUEMBED_HD WonColumns with_width(std::int64_t width) const {
    return {gradient.with_width(width), winners, winners_stride};
  }

  CUEMBED_HD Row locate(std::int64_t bag, std::int32_t position) const {
    return {static_cast<std::int32_t>(bag), position};
  }
  CUEMBED_HD static Row stand_in(const void* /*zeros*/, int /*first_column*/) { return {-1, -1}; }
  const void* address(Row row) const { return row.bag < 0 ? nullptr : gradient.locate(row.bag, 0); }

  template <int N>
  CUEMBED_HD vec<T, N> read(Row row, int column) const {
    if (row.bag < 0) return {};
    const FeatureMap::Result result = gradient.map.find(row.bag);
    vec<T, N> values = load_input<N>(gradient.matrix.row(result.row) + result.column + column);
    if (!result.may_be_max) return values;
    const auto won_by =
        load_input<N>(winners + result.row * winners_stride + result.padded_column + column);
    CUEMBED_UNROLL
    for (int i = 0; i < N; ++i) values[i] = won_by[i] == row.position ? values[i] : T{};
    return values;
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

// A feature of odd width shifts the columns of all later features in a set's output, so none of
// them could be read or written in wide loads. A large batch on the GPU therefore goes through a
// scratch matrix in which gaps keep every feature aligned.
#pragma once

#include <cstdint>

#include "cuembed/detail/tables/tables.hpp"

namespace cuembed::detail {

/// Copies between a set's output, or its gradient, and the padded form. A call takes one column of
/// a few rows, so that a warp's accesses are contiguous and several are in flight together.
struct CopyColumns {
  static constexpr int rows_each = 16;

  TablesView tables;
  OutMatrix plain;
  OutMatrix padded;
  bool pads;

  std::int64_t calls() const { return ceil_div<std::int64_t>(plain.rows, rows_each) * plain.width; }

  CUEMBED_HD void operator()(std::int32_t call) const {
    const auto width = static_cast<std::int32_t>(plain.width);
    const std::int32_t column = call % width;
    const std::int64_t first_row = std::int64_t{call / width} * rows_each;
    const FeatureInfo feature = tables.features[last_where(
        tables.feature_count, [&](int f) { return tables.features[f].column <= column; })];
    const std::int64_t rows = smaller<std::int64_t>(plain.rows - first_row, rows_each);
    const OutMatrix own = plain.block(first_row, column, rows, 1);
    const OutMatrix other =
        padded.block(first_row, feature.padded_column + column - feature.column, rows, 1);
    with_dtype(plain.dtype, [&](auto type) {
      using T = typename decltype(type)::type;
      copy((pads ? own : other).as<T>(), (pads ? other : own).as<T>());
    });
  }

 private:
  template <class T>
  CUEMBED_HD static void copy(Matrix<T> from, Matrix<T> to) {
    T values[rows_each];
    CUEMBED_UNROLL
    for (int i = 0; i < rows_each; ++i) values[i] = *from.row(i < from.rows ? i : 0);
    CUEMBED_UNROLL
    for (int i = 0; i < rows_each; ++i) {
      if (i < to.rows) *to.row(i) = values[i];
    }
  }
};

/// Takes the padded form of `plain` from `memory`.
template <class Memory>
CopyColumns take_padded(Memory& memory, const Tables& tables, InMatrix plain, bool pads) {
  const std::int64_t width = tables.padded_columns;
  char* const data = memory.template take<char>(plain.rows * width * size_of(plain.dtype));
  return {tables.view, as_writable(plain), {data, plain.dtype, plain.rows, width, width}, pads};
}

}  // namespace cuembed::detail

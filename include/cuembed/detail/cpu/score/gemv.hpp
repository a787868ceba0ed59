// The matrix-vector product: `score_rows` for a row-major matrix, and `score_columns` for a
// transposed one. Where a long sum is split depends only on the shape, so the thread count does not
// change its bits.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuembed/detail/cpu/score/row_reduce.hpp"
#include "cuembed/detail/engine/scores.hpp"
#include "cuembed/detail/engine/sinks.hpp"

namespace cuembed::detail::cpu {

/// The columns of a split, few enough for its slice of the vector to stay in L2.
inline constexpr int gemv_split_columns = 16 << 10;
/// For a transposed matrix: the columns whose sums stay in L1, and the fewest rows of a split,
/// which bounds the memory of the partial sums.
inline constexpr int gemv_slice_columns = 2 << 10;
inline constexpr int gemv_split_rows = 512;
/// The rows that are added to those sums in one pass.
inline constexpr int gemv_pass_rows = 8;

/// Calls `f(column, columns)` for 8 columns at a time, and then for 1 at a time. `columns` is a
/// compile-time constant.
template <class F>
void for_each_vector(int width, const F& f) {
  int column = 0;
  for (; column + 8 <= width; column += 8) f(column, std::integral_constant<int, 8>{});
  for (; column < width; ++column) f(column, std::integral_constant<int, 1>{});
}

template <class Acc>
const Acc* wide_vector(CpuContext& context, InFloats vector, std::int64_t length) {
  if (vector.dtype == dtype_of<Acc>()) return static_cast<const Acc*>(vector.data);
  Acc* const wide = context.take<Acc>(length);
  const InMatrix given{vector.data, vector.dtype, 1, length, length};
  with_best_math([&](auto math) {
    math.run([&] {
      for_each_vector(static_cast<int>(length), [&](int column, auto columns) {
        store(wide + column,
              load_as<Acc, decltype(columns)::value, decltype(math)>(given, 0, column));
      });
    });
  });
  return wide;
}

/// Calls `reduce(math, partial_sums, begin, end)` for ranges of `task_items` out of `items`. It
/// writes a row of `partial_sums` for each split, and those rows are then added in order.
template <class Acc, class Reduce>
void reduce_splits(CpuContext& context, OutFloats out, std::int64_t results, std::int64_t splits,
                   std::int64_t items, std::int64_t task_items, const Reduce& reduce) {
  Acc* const sums = splits > 1 ? context.take<Acc>(splits * results) : nullptr;
  const OutFloats target = splits > 1 ? OutFloats(sums) : out;
  const OutMatrix partial_sums{target.data, target.dtype, splits, results, results};
  context.run_ranges(items, task_items, [&](std::int64_t begin, std::int64_t end) {
    with_best_math([&](auto math) { math.run([&] { reduce(math, partial_sums, begin, end); }); });
  });
  if (splits == 1) return;
  const auto join = [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t split = 1; split < splits; ++split) {
      for (std::int64_t i = begin; i < end; ++i) sums[i] += sums[split * results + i];
    }
    for (std::int64_t i = begin; i < end; ++i) out.set(i, sums[i]);
  };
  context.run_ranges(results, tuning::task_indices, join);
}

template <class Source>
void score_rows(CpuContext& context, const Source& source, InFloats vector, OutFloats out) {
  using Acc = Wide<typename Source::Element>;
  const int length = source.width();
  const std::int64_t results = source.rows();
  const RowScores<Source, Acc> job{source, wide_vector<Acc>(context, vector, length), 0};
  const int splits = ceil_div(length, gemv_split_columns);
  const std::int64_t split_bytes = length / splits * std::int64_t{sizeof(typename Source::Element)};
  // An item is one split of one row.
  const auto reduce = [&](auto math, const OutMatrix& partial_sums, std::int64_t begin,
                          std::int64_t end) {
    using Math = decltype(math);
    const auto local = job;  // Stores cannot alias a local copy.
    const OutMatrix items{partial_sums.data, partial_sums.dtype, splits * results, 1, 1};
    for (std::int64_t split = begin / results; split * results < end; ++split) {
      const int first = static_cast<int>(split) * gemv_split_columns;
      const int last = std::min(first + gemv_split_columns, length);
      const std::int64_t base = split * results;
      for (std::int64_t i = std::max(begin, base); i < std::min(end, base + results); ++i) {
        const vec<Acc, 1> total{
            reduce_row<Math>(local, local.source.locate(i - base, 0), first, last)};
        store_rounded<Math>(items, i, 0, total);
      }
    }
  };
  reduce_splits<Acc>(context, out, results, splits, splits * results, rows_per_task(split_bytes),
                     reduce);
}

/// Adds `count` rows, times their factors, to the sums of `width` columns from `first` on.
template <class Math, int count, class Source, class Acc>
void add_scaled_rows(const Source& source, std::int64_t row, const Acc* factors, int first,
                     int width, Acc* sums) {
  typename Source::Row rows[count];
  for (int i = 0; i < count; ++i) rows[i] = source.locate(row + i, 0);
  const vec<Acc, count> scales = load<count>(factors + row);
  for_each_vector(width, [&](int column, auto columns) {
    constexpr int N = decltype(columns)::value;
    vec<Acc, N> total = Math::template cast<Acc>(load<N>(sums + column));
    CUEMBED_CPU_UNROLL
    for (int i = 0; i < count; ++i) {
      // In one expression, or GCC sends the loaded row through the stack.
      total = Math::fma(scales[i],
                        Math::template cast<Acc>(source.template read<N>(rows[i], first + column)),
                        total);
    }
    store(sums + column, total);
  });
}

template <class Source>
void score_columns(CpuContext& context, const Source& source, InFloats vector, OutFloats out) {
  using Acc = Wide<typename Source::Element>;
  const int results = source.width();
  const Acc* const factors = wide_vector<Acc>(context, vector, source.rows());
  const int slices = ceil_div(results, gemv_slice_columns);
  const std::int64_t slice_bytes =
      results / slices * std::int64_t{sizeof(typename Source::Element)};
  const auto split_rows = std::max<std::int64_t>(rows_per_task(slice_bytes), gemv_split_rows);
  const std::int64_t splits = ceil_div(source.rows(), split_rows);
  // An item is one split of one slice.
  const auto reduce = [&](auto math, const OutMatrix& partial_sums, std::int64_t begin,
                          std::int64_t end) {
    using Math = decltype(math);
    for (std::int64_t item = begin; item < end; ++item) {
      const std::int64_t split = item / slices;
      const int first = static_cast<int>(item % slices) * gemv_slice_columns;
      const int width = std::min(results - first, gemv_slice_columns);
      alignas(tuning::cache_line) Acc sums[gemv_slice_columns];
      std::fill_n(sums, width, Acc{});
      const std::int64_t last_row = std::min((split + 1) * split_rows, source.rows());
      std::int64_t k = split * split_rows;
      for (; k + gemv_pass_rows <= last_row; k += gemv_pass_rows) {
        add_scaled_rows<Math, gemv_pass_rows>(source, k, factors, first, width, sums);
      }
      for (; k < last_row; ++k) add_scaled_rows<Math, 1>(source, k, factors, first, width, sums);
      for_each_vector(width, [&](int column, auto columns) {
        store_rounded<Math>(partial_sums, split, first + column,
                            load<decltype(columns)::value>(sums + column));
      });
    }
  };
  const std::int64_t item_bytes = slice_bytes * std::min(split_rows, source.rows());
  reduce_splits<Acc>(context, out, results, splits, splits * slices, rows_per_task(item_bytes),
                     reduce);
}

}  // namespace cuembed::detail::cpu

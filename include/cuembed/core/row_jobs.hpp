// Jobs for the two small engines.
//
// A job for the row copy maps row i to a source address, where null stands for zeros.
// A job for the row reduce `locate`s the operands of result i, multiplies N of their columns at a
// time, and is handed the total.
//
// Both get a `report` function for the bad entries that they meet.
#pragma once

#include <cstdint>

#include "cuembed/core/lookups.hpp"
#include "cuembed/core/sources.hpp"

namespace cuembed::detail {

/// The row that a position names, or -1 if it is absent.
template <class Report>
CUEMBED_HD std::int64_t checked_row(const Lookups& lookups, std::int64_t index,
                                    std::int32_t position, const Report& report) {
  if (lookups.is_present(index)) return index;
  if (lookups.is_bad(index)) report(lookups.index_fault(index, position));
  return -1;
}

/// Row copy: the table row of each index.
struct LookUpRows {
  Lookups lookups;
  InMatrix table;

  int access_width() const { return detail::access_width(table); }

  CUEMBED_HD std::int64_t read(std::int64_t i) const { return lookups.indices[i]; }

  template <class Report>
  CUEMBED_HD const void* locate(std::int64_t i, std::int64_t index, const Report& report) const {
    const std::int64_t row = checked_row(lookups, index, static_cast<std::int32_t>(i), report);
    if (row < 0) return nullptr;
    return static_cast<const char*>(table.data) + row * table.stride * size_of(table.dtype);
  }
};

/// Row reduce: each position's table row times its bag's output gradient.
template <class T>
struct RowDots {
  using Element = T;
  using Acc = Wide<T>;
  struct Operands {
    const T* row;  // null for an absent entry, whose result is zero
    std::int32_t bag;
  };

  Lookups lookups;
  Matrix<const T> table;
  InMatrix grad_output;
  OutFloats out;

  int width() const { return static_cast<int>(table.width); }
  int access_width() const {
    return static_cast<int>(
        widest_access(detail::access_width(table) | detail::access_width(grad_output)));
  }

  template <class Report>
  CUEMBED_HD Operands locate(std::int32_t position, const Report& report) const {
    if (!lookups.covers(position)) return {nullptr, 0};
    const std::int64_t row = checked_row(lookups, lookups.indices[position], position, report);
    if (row < 0) return {nullptr, 0};
    return {table.row(row), lookups.bag_of(position)};
  }

  /// The part of the operands that comes from far away, so that an engine can ask for it early.
  template <int N>
  CUEMBED_HD vec<T, N> load(Operands operands, int column) const {
    return MatrixRows<T>{table}.template load<N>(operands.row, column);
  }

  template <class Math, int N>
  CUEMBED_HD vec<Acc, N> multiply_add(Operands operands, int column, const vec<T, N>& loaded,
                                      const vec<Acc, N>& sum) const {
    if (operands.row == nullptr) return sum;
    return fma(Math::template cast<Acc>(loaded),
               load_as<Acc, N, Math>(grad_output, operands.bag, column), sum);
  }

  CUEMBED_HD void write(std::int32_t position, Acc total) const { out.set(position, total); }
};

}  // namespace cuembed::detail

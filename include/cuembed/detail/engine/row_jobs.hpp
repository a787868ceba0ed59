// What the two small engines ask of a job, and the jobs for lookups and for the weights' gradient.
//
// The row copy finds the source of output row i in two steps, so that the loads of several rows
// overlap: `read` gives a key, such as an index, and `locate` turns the key into an address. A null
// address stands for a row of `fill()`, which is 8 bytes of a repeating pattern. `read` also gets
// the key of an earlier row, or `no_key`, to start a search from. The engine also reports
// `fault(i)` for each i below `checks()`, by which a job validates its offsets.
//
// The row reduce calls `locate` for the operands of result i. It multiplies what `load` and
// `factors` give, N columns at a time, and passes the total to `write`.
//
// In both, `locate` gets a `report` function for the bad entries that it meets.
#pragma once

#include <cstdint>

#include "cuembed/detail/base/lookups.hpp"
#include "cuembed/detail/engine/sources.hpp"

namespace cuembed::detail {

inline constexpr std::int64_t no_key = -1;

/// Divides a number of any size; `Divisor::divide` takes only those below 2^31.
CUEMBED_HD std::int64_t quotient(std::int64_t dividend, const Divisor& divisor) {
  if (dividend > INT32_MAX) return dividend / divisor.value();
  return divisor.divide(static_cast<std::uint32_t>(dividend));
}

// What the row copy asks of its output, beside an `access_width`.

CUEMBED_HD std::int64_t row_count(InMatrix m) { return m.rows; }
CUEMBED_HD std::int64_t row_bytes(InMatrix m) { return m.width * size_of(m.dtype); }

template <class Void>
CUEMBED_HD LikeVoid<Void, char>* row_address(const UntypedMatrix<Void>& m, std::int64_t row) {
  return static_cast<LikeVoid<Void, char>*>(m.data) + row * (m.stride * size_of(m.dtype));
}

/// The row that a position names, or `absent_row`.
template <class Report>
CUEMBED_HD std::int64_t checked_row(const Lookups& lookups, std::int64_t index,
                                    std::int32_t position, const Report& report) {
  if (lookups.is_present(index)) return index;
  if (lookups.is_bad(index)) report(lookups.index_fault(index, position));
  return absent_row;
}

/// Row copy: the table row of each index.
struct LookUpRows {
  Lookups lookups;
  InMatrix table;
  bool fills_with_nan = false;

  int access_width() const { return detail::access_width(table); }
  /// A number whose bits are all ones is NaN in every float type.
  CUEMBED_HD std::uint64_t fill() const { return fills_with_nan ? UINT64_MAX : 0; }
  CUEMBED_HD static std::int64_t checks() { return 0; }
  CUEMBED_HD static Fault fault(std::int64_t /*i*/) { return {}; }

  CUEMBED_HD std::int64_t read(std::int64_t i, std::int64_t /*earlier*/) const {
    return lookups.indices[i];
  }

  template <class Report>
  CUEMBED_HD const void* locate(std::int64_t i, std::int64_t index, const Report& report) const {
    const std::int64_t row = checked_row(lookups, index, static_cast<std::int32_t>(i), report);
    return row < 0 ? nullptr : row_address(table, row);
  }
};

/// Row reduce: each position's table row times its bag's output gradient. If that is known to have
/// the table's type, no branch on its type keeps its loads from being in flight together.
template <class T, bool has_one_type = false>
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
  int width_of(Operands /*operands*/) const { return width(); }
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

  /// Loads the table's columns. They are the likely cache miss, so an engine issues this ahead of
  /// `factors`.
  template <int N>
  CUEMBED_HD vec<T, N> load(Operands operands, int column) const {
    return load_input<N>((operands.row != nullptr ? operands.row : table.data) + column,
                         operands.row != nullptr);
  }

  template <class Math, int N>
  CUEMBED_HD vec<Acc, N> factors(Operands operands, int column) const {
    if constexpr (has_one_type) {
      const T* const address = grad_output.as<T>().row(operands.bag) + column;
      return Math::template cast<Acc>(load_input<N>(address, operands.row != nullptr));
    }
    if (operands.row == nullptr) return {};
    return load_as<Acc, N, Math>(grad_output, operands.bag, column);
  }

  CUEMBED_HD void write(std::int32_t position, Acc total) const { out.set(position, total); }
};

}  // namespace cuembed::detail

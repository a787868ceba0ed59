// The products of the weights' gradient. This is all of it that is compiled for each element type.
#pragma once

#include "cuembed/detail/engine/row_jobs.hpp"
#include "cuembed/detail/ops/backends.hpp"
#include "cuembed/detail/ops/declarations.hpp"

namespace cuembed::detail {

/// `RowDots` for the features of a set whose tables have type T, each with its own width.
template <class T>
struct FeatureDots {
  using Element = T;
  using Acc = Wide<T>;
  struct Operands {
    const T* row;
    std::int32_t output_row;
    std::int32_t output_column;
    std::int32_t width;  // 0 for an absent entry
  };

  TableLookups lookups;
  InMatrix grad_output;
  OutFloats out;
  int max_width;
  int access;
  /// The first type's job writes zeros for all other entries, and later ones leave those alone.
  bool is_first;

  int width() const { return max_width; }
  static int width_of(Operands operands) { return operands.width; }
  int access_width() const { return access; }

  template <class Report>
  CUEMBED_HD Operands locate(std::int32_t position, const Report& report) const {
    const Entry entry = lookups.entry(position, report);
    if (entry.row < 0 || entry.table.matrix.dtype != dtype_of<T>()) return {};
    return {entry.table.matrix.as<T>().row(entry.row), lookups.output_row_of(position),
            lookups.tables.features[entry.feature].column,
            static_cast<std::int32_t>(entry.table.matrix.width)};
  }

  template <int N>
  CUEMBED_HD vec<T, N> load(Operands operands, int column) const {
    return column < operands.width ? load_input<N>(operands.row + column) : vec<T, N>{};
  }

  template <class Math, int N>
  CUEMBED_HD vec<Acc, N> factors(Operands operands, int column) const {
    if (column >= operands.width) return {};
    return load_as<Acc, N, Math>(grad_output, operands.output_row, operands.output_column + column);
  }

  CUEMBED_HD void write(std::int32_t position, Acc total) const {
    if (is_first || total != 0) out.set(position, total);
  }
};

template <class T, class Traits, class Ctx>
void dot_rows(Ctx& context, [[maybe_unused]] const Tables& tables, const TableLookups& lookups,
              InMatrix grad_output, OutFloats out, [[maybe_unused]] const std::uint32_t* order) {
  if constexpr (Traits::may_be_set) {
    if (tables.is_set()) {
      const auto access = static_cast<int>(widest_access(
          tables.access_widths | tables.column_access_width | access_width(grad_output)));
      return reduce_rows(
          context, lookups.all,
          FeatureDots<T>{lookups, grad_output, out, static_cast<int>(tables.max_width), access,
                         tables.formats[0].format.dtype == dtype_of<T>()});
    }
  }
  const auto table = InMatrix(lookups.tables.lone_table.matrix).as<T>();
  if constexpr (Ctx::on_gpu) {
    if (grad_output.dtype == dtype_of<T>()) {
      return reduce_rows_in_order(context, RowDots<T, true>{lookups.all, table, grad_output, out},
                                  order);
    }
  }
  reduce_rows(context, lookups.all, RowDots<T>{lookups.all, table, grad_output, out});
}

}  // namespace cuembed::detail

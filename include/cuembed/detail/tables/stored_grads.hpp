// The stored gradients that `apply` is given. Each is the output gradient of a plain lookup of its
// rows, so together they are one batch of the tables laid end to end.
#pragma once

#include "cuembed/detail/tables/lookups.hpp"

namespace cuembed {

/// A gradient for `apply`, which optimizers.hpp describes.
struct StoredGrad {
  InMatrix values;
  InIntegers rows = nullptr;
  const std::int32_t* faulty = nullptr;
};

namespace detail {

struct StoredPart : StoredGrad {
  /// The rows of the gradients before this one.
  std::int64_t first_position = 0;
};

/// What the host knows of the gradients.
struct StoredBatch {
  SmallVector<StoredPart> parts;
  SmallVector<PartSize> sizes;
  std::int64_t nnz = 0;

  explicit StoredBatch(const SmallVector<StoredGrad>& grads) {
    for (const StoredGrad& grad : grads) {
      require(grad.values.rows >= 0 && grad.values.rows <= INT32_MAX - nnz, Operation::apply,
              "a call takes fewer than 2^31 rows of gradients in all, got ", grad.values.rows,
              " after ", nnz);
      parts.push_back({grad, nnz});
      sizes.push_back({grad.values.rows, grad.values.width});
      nnz += grad.values.rows;
    }
  }
};

/// The gradients as kernels see them. As in `TablesView`, a lone table's needs no array.
struct StoredView {
  const StoredPart* parts = nullptr;
  int count = 1;
  StoredPart lone_part;

  CUEMBED_HD StoredPart part(int table) const {
    return parts != nullptr ? parts[table] : lone_part;
  }
};

/// Writes the sort's key for each row of the gradients.
template <class Report>
struct WriteStoredKey {
  StoredView grads;
  TablesView tables;
  Report report;
  OutIntegers keys;

  CUEMBED_HD void operator()(std::int32_t position) const {
    const int number =
        last_where(grads.count, [&](int t) { return grads.parts[t].first_position <= position; });
    const StoredPart grad = grads.part(number);
    const TableInfo table = tables.table(number);
    const std::int64_t row = row_of(grad, position - grad.first_position, table.matrix.rows);
    keys.set(position, row < 0 ? row : table.first_row + row);
  }

 private:
  CUEMBED_HD std::int64_t row_of(const StoredGrad& grad, std::int64_t i, std::int64_t rows) const {
    if (!grad.rows) return is_zero(grad.values, i) ? absent_row : i;
    const std::int64_t row = grad.rows[i];
    if (row >= absent_row && row < rows) return row;
    report(Fault{FaultKind::index, row, i, rows});
    return bad_row;
  }

  CUEMBED_HD static bool is_zero(const InMatrix& values, std::int64_t row) {
    return with_dtype(values.dtype, [&](auto type) {
      using T = typename decltype(type)::type;
      const T* const numbers = values.as<T>().row(row);
      std::int64_t column = 0;
      while (column < values.width && cast<Wide<T>>(numbers[column]) == 0) ++column;
      return column == values.width;
    });
  }
};

/// Marks the transpose as faulty if a gradient is, so that no table is updated.
struct CopyFaultyMark {
  StoredView grads;
  std::int32_t* faulty;

  CUEMBED_HD void operator()(std::int32_t table) const {
    const std::int32_t* const mark = grads.part(table).faulty;
    if (mark != nullptr && *mark != 0) *faulty = 1;
  }
};

}  // namespace detail
}  // namespace cuembed

// The weights' gradient with its entries in the order of their rows. Each product has the bits that
// it has in the batch's order.
//
// On an H100, with a million uniform lookups in a million rows of 2 KB, it takes 550 us with its
// sort, against 710. If the batch is so skewed that the cache already holds its repeated rows, the
// sort's 40 us are lost. One kernel for both this and the table's gradient saved only 45 us more.
#pragma once

#include "cuembed/detail/cuda/score/row_reduce.cuh"
#include "cuembed/detail/cuda/scratch/row_order.hpp"
#include "cuembed/detail/cuda/sort/transpose.cuh"

namespace cuembed::detail::cuda {

/// Returns all the positions, sorted by row, or null if that would not pay. The scratch for it is
/// optional, since a caller may have sized it without the table. The list lasts until the context's
/// scratch is next taken.
template <class Ctx>
const std::uint32_t* order_by_row(const Ctx& context, const Tables& tables,
                                  const Lookups& lookups) {
  if (!repays_row_order(context.tuning, tables, lookups)) return nullptr;
  Arena needed;
  count_row_order(needed, lookups);
  if (!context.has_room_for(needed)) return nullptr;
  // The sort does not see the bags, so it cannot tell which bad indices lie outside them all.
  Ctx silent = context;
  silent.report.record = {};
  const Lookups entries = one_bag_each(lookups);
  const TransposedView sorted = lay_out_transposed(silent, entries, {});
  sort_by_row(silent, entries, sorted);
  return sorted.bags;
}

template <class T>
struct OrderedRowDots : RowDots<T, true> {
  using Dots = RowDots<T, true>;
  using typename Dots::Operands;

  const std::uint32_t* order;

  __device__ Operands locate(std::int32_t i, const Reporter& report) const {
    return Dots::locate(static_cast<std::int32_t>(order[i]), report);
  }

  /// Without the hint, the rows push the output gradient out of the cache, and the order gains
  /// nothing.
  template <int N>
  __device__ vec<T, N> load(Operands operands, int column) const {
    const bool is_present = operands.row != nullptr;
    return load_words<N>((is_present ? operands.row : this->table.data) + column, is_present,
                         Use::once);
  }

  __device__ void write(std::int32_t i, Wide<T> total) const {
    Dots::write(static_cast<std::int32_t>(order[i]), total);
  }
};

/// `order` is the result of `order_by_row`.
template <class T>
void reduce_rows_in_order(CudaContext& context, const RowDots<T, true>& dots,
                          const std::uint32_t* order) {
  if (order == nullptr) return reduce_rows(context, dots.lookups, dots);
  reduce_rows(context, dots.lookups, OrderedRowDots<T>{dots, order});
}

}  // namespace cuembed::detail::cuda

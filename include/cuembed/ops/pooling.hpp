// Forward, once the arguments are checked and the entries are in bag order.
#pragma once

#include "cuembed/core/row_jobs.hpp"
#include "cuembed/core/sinks.hpp"

namespace cuembed::detail {

/// Every mode but max, with sums in `Acc`.
template <class Acc, class Ctx, class T>
void add_up_rows(Ctx& context, const Lookups& ordered, Matrix<const T> table, Mode mode,
                 OutMatrix out) {
  if (ordered.layout == Layout::fixed && ordered.hotness == 1 && !ordered.weights &&
      out.dtype == dtype_of<T>()) {
    copy_rows(context, LookUpRows{ordered, table}, out);
  } else if (mode == Mode::mean) {
    gather_reduce(context, ordered, MatrixRows<T>{table}, SumAndTotal<Acc>{}, StoreMean{out});
  } else {
    gather_reduce(context, ordered, MatrixRows<T>{table}, Sum<Acc>{}, StoreSum{out});
  }
}

template <class Ctx, class T>
void pool_rows(Ctx& context, const Lookups& ordered, Matrix<const T> table, Mode mode,
               OutMatrix out, Sums sums, std::int32_t* winners) {
  if (ordered.layout == Layout::fixed && ordered.nnz == 0) {
    zero_rows(context, out);
  } else if (mode == Mode::max) {
    gather_reduce(context, ordered, MatrixRows<T>{table}, Max<Wide<T>>{}, StoreMax{out, winners});
  } else if (sums == Sums::table_type) {
    add_up_rows<T>(context, ordered, table, mode, out);
  } else {
    add_up_rows<Wide<T>>(context, ordered, table, mode, out);
  }
}

}  // namespace cuembed::detail

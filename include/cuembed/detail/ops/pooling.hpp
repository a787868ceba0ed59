// Forward, once the arguments are checked and the entries are in bag order.
#pragma once

#include "cuembed/detail/engine/row_jobs.hpp"
#include "cuembed/detail/engine/sinks.hpp"

namespace cuembed::detail {

/// Every mode but max, with sums in `Acc`.
template <class Acc, class Ctx, class Source>
void add_up_rows(Ctx& context, const Lookups& ordered, const Source& source, Mode mode,
                 OutMatrix out) {
  if constexpr (!is_quantized<Source>) {
    if (ordered.layout == Layout::fixed && ordered.hotness == 1 && !ordered.weights &&
        out.dtype == dtype_of<typename Source::Element>()) {
      return copy_rows(context, LookUpRows{ordered, source.matrix}, out);
    }
  }
  if (mode == Mode::mean) {
    gather_reduce(context, ordered, source, SumAndTotal<Acc>{}, StoreMean{out});
  } else {
    gather_reduce(context, ordered, source, Sum<Acc>{}, StoreSum{out});
  }
}

template <class Ctx, class Source>
void pool_rows(Ctx& context, const Lookups& ordered, const Source& source, Mode mode, OutMatrix out,
               Sums sums, std::int32_t* winners) {
  using Acc = Wide<typename Source::Element>;
  if (ordered.layout == Layout::fixed && ordered.nnz == 0) {
    zero_rows(context, out);
  } else if (mode == Mode::max) {
    gather_reduce(context, ordered, source, Max<Acc>{}, StoreMax{out, winners});
  } else if (sums == Sums::table_type) {
    add_up_rows<NarrowSum<Source>>(context, ordered, source, mode, out);
  } else {
    add_up_rows<Acc>(context, ordered, source, mode, out);
  }
}

}  // namespace cuembed::detail

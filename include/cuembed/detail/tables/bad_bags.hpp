// Finds which results of a forward a bad index has made wrong, for `Bags::nan_if_bad`.
#pragma once

#include "cuembed/detail/tables/lookups.hpp"

namespace cuembed::detail {

struct BadBags {
  TableLookups lookups;
  OutMatrix out;

  CUEMBED_HD const Lookups& bags() const { return lookups.all; }

  /// The block of `out` that holds the result of this entry's bag, if its index is bad. Otherwise
  /// it has no rows.
  CUEMBED_HD OutMatrix spoiled_by(std::int32_t position) const {
    // A lone table's good indices, which is nearly all of them, need no look at the offsets.
    if (!lookups.tables.is_set() && !bags().is_bad(bags().indices[position])) return {};
    const Entry entry = lookups.entry(position, [](const Fault& /*reported by the forward*/) {});
    if (entry.row != bad_row) return {};
    const std::int64_t row = lookups.is_concat ? position : bags().bag_of(position) % lookups.batch;
    const int column = entry.feature < 0 ? 0 : lookups.tables.features[entry.feature].column;
    return out.block(row, column, 1, entry.table.matrix.width);
  }
};

}  // namespace cuembed::detail

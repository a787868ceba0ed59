// Finds which results of a forward a bad index has made wrong, for `Bags::nan_if_bad`.
#pragma once

#include "cuembed/detail/tables/lookups.hpp"

namespace cuembed::detail {

template <bool may_be_set>
struct BadBags {
  TableLookups lookups;
  OutMatrix out;

  CUEMBED_HD const Lookups& bags() const { return lookups.all; }

  /// The block of `out` that holds the result of this entry's bag, if its index is bad. Otherwise
  /// it has no rows.
  CUEMBED_HD OutMatrix spoiled_by(std::int32_t position) const {
    if (!may_be_set || !lookups.tables.is_set()) {
      if (!bags().is_bad(bags().indices[position]) || !bags().covers(position)) return {};
      return out.block(bags().bag_of(position), 0, 1, out.width);
    }
    const Entry entry = lookups.entry(position, [](const Fault& /*reported by the forward*/) {});
    if (entry.row != bad_row) return {};
    const std::int64_t row = lookups.is_concat ? position : bags().bag_of(position) % lookups.batch;
    return out.block(row, lookups.tables.features[entry.feature].column, 1,
                     entry.table.matrix.width);
  }
};

}  // namespace cuembed::detail

// Finds which results of a forward a bad index has made wrong, for `Bags::nan_if_bad`.
#pragma once

#include "cuembed/detail/tables/lookups.hpp"

namespace cuembed::detail {

struct BadLoneBags {
  Lookups lookups;
  OutMatrix out;

  CUEMBED_HD const Lookups& bags() const { return lookups; }

  /// No index from position `first` up to `end` is bad if it is below this and not negative.
  CUEMBED_HD std::int64_t safe_rows(std::int32_t /*first*/, std::int32_t /*end*/) const {
    return lookups.num_rows;
  }

  /// The block of `out` that holds the result of this entry's bag, if its index is bad. Otherwise
  /// it has no rows.
  CUEMBED_HD OutMatrix spoiled_by(std::int32_t position) const {
    if (!lookups.is_bad(lookups.indices[position]) || !lookups.covers(position)) return {};
    return out.block(lookups.bag_of(position), 0, 1, out.width);
  }
};

template <bool may_be_set>
struct BadBags {
  TableLookups lookups;
  OutMatrix out;

  CUEMBED_HD const Lookups& bags() const { return lookups.all; }

  CUEMBED_HD std::int64_t safe_rows(std::int32_t first, std::int32_t end) const {
    if (!may_be_set || !lookups.tables.is_set()) return bags().num_rows;
    if (bags().layout == Layout::coo) return 0;
    std::int64_t least = INT64_MAX;
    for (int f = lookups.feature_of(first), last = lookups.feature_of(end - 1); f <= last; ++f) {
      if (lookups.takes(f)) least = smaller(least, lookups.table_of(f).matrix.rows);
    }
    return least;
  }

  CUEMBED_HD OutMatrix spoiled_by(std::int32_t position) const {
    if (!may_be_set || !lookups.tables.is_set())
      return BadLoneBags{bags(), out}.spoiled_by(position);
    const Entry entry = lookups.entry(position, [](const Fault& /*reported by the forward*/) {});
    if (entry.row != bad_row) return {};
    return out.block(lookups.output_row_of(position), lookups.tables.features[entry.feature].column,
                     1, entry.table.matrix.width);
  }
};

}  // namespace cuembed::detail

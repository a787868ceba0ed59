// Which part of a forward's output a bad index has made wrong, for `Bags::nan_if_bad`.
//
// A job has the `bags()` of the call and its whole `out`. `spoiled_by(position)` is the result of
// that entry's bag if its index is bad, and otherwise has no rows.
#pragma once

#include "cuembed/detail/tables/set/lookups.hpp"

namespace cuembed::detail {

struct BadBags {
  Lookups lookups;
  OutMatrix out;

  CUEMBED_HD const Lookups& bags() const { return lookups; }

  CUEMBED_HD OutMatrix spoiled_by(std::int32_t position) const {
    if (!lookups.is_bad(lookups.indices[position]) || !lookups.covers(position)) return {};
    return out.block(lookups.bag_of(position), 0, 1, out.width);
  }
};

struct BadSetBags {
  SetLookups lookups;
  OutMatrix out;

  CUEMBED_HD const Lookups& bags() const { return lookups.all; }

  CUEMBED_HD OutMatrix spoiled_by(std::int32_t position) const {
    const std::int64_t index = lookups.all.indices[position];
    if (lookups.all.is_padding(index) || !lookups.all.covers(position)) return {};
    const FeatureInfo feature = lookups.set.features[lookups.feature_of(position)];
    const OutMatrix& table = lookups.set.tables[feature.table].matrix;
    if (index >= 0 && index < table.rows) return {};
    const std::int64_t row =
        lookups.is_concat ? position : lookups.all.bag_of(position) % lookups.batch;
    return out.block(row, feature.column, 1, table.width);
  }
};

}  // namespace cuembed::detail

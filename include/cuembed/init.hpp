/// Initializers whose numbers depend only on the seed, the table's name, the row's id and the
/// column. They are the same bits on both back ends, and however a table is cut into shards.
///
///     cuembed::init::fill(device, table, cuembed::init::normal(0.01), {seed, "items"});
///
/// A float32 table is the float64 one rounded, and a 16-bit table is the float32 one rounded.
#pragma once

#include "cuembed/detail/base/distribution.hpp"
#include "cuembed/detail/ops/declarations.hpp"

#if !defined(CUEMBED_PRECOMPILED)
#include "cuembed/detail/ops/fill.hpp"
#endif

namespace cuembed::init {

/// Rounding to the table's type may reach either end.
constexpr Distribution uniform(double low, double high) {
  return {Distribution::Kind::uniform, low, high - low};
}

constexpr Distribution normal(double std, double mean = 0) {
  return {Distribution::Kind::normal, mean, std};
}

constexpr Distribution constant(double value) { return {Distribution::Kind::constant, value, 0}; }

/// Writes all of `table`, which may have any float type. It takes no scratch, and does not wait.
/// A distribution that is not finite in that type is a `std::invalid_argument`, with nothing
/// written.
template <class Device>
void fill(const Device& device, OutMatrix table, const Distribution& distribution,
          const Rows& rows) {
  detail::run_fill(device, table, distribution, rows);
}

}  // namespace cuembed::init

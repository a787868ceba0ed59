#pragma once

#include <cmath>

#include "cuembed/detail/base/checks.hpp"
#include "cuembed/detail/cpu/runtime/row_teams.hpp"
#include "cuembed/detail/ops/backends.hpp"
#include "cuembed/detail/ops/declarations.hpp"
#include "cuembed/detail/tables/initial_rows.hpp"

#if defined(__CUDACC__)
#include "cuembed/detail/cuda/runtime/row_teams.cuh"
#endif

namespace cuembed::detail {

/// Refuses a distribution that could put NaN or infinity in a table of this type.
inline void check_distribution(Operation operation, const init::Distribution& from, DType dtype) {
  using Kind = init::Distribution::Kind;
  require(from.kind <= Kind::normal, operation, "the distribution's kind is unknown");
  require(std::isfinite(from.shift) && std::isfinite(from.scale), operation,
          "the distribution's parameters are not all finite");
  require(from.scale >= 0, operation,
          from.kind == Kind::normal ? "std is negative" : "low is above high");
  // The smallest input of the Box-Muller transform is 2^-32.
  constexpr double most_deviations = 6.67;
  const double start = std::abs(from.shift);
  const double reach = from.kind == Kind::normal ? start + most_deviations * from.scale
                                                 : larger(start, std::abs(from.shift + from.scale));
  const bool fits = with_dtype(dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    return std::isfinite(cast<double>(cast<T>(cast<Wide<T>>(reach))));
  });
  require(fits, operation, "the numbers reach a magnitude of ", reach,
          ", which is too large for the table's type");
}

template <class Device>
void run_fill(const Device& device, OutMatrix table, const init::Distribution& distribution,
              const init::Rows& rows) {
  constexpr Operation operation = Operation::fill;
  check_table(operation, "table", table, Context<Device>::on_gpu);
  check_rows_apart(operation, "table", table.rows, table.width, table.stride);
  check_distribution(operation, distribution, table.dtype);

  Context<Device> context(device, operation);
  const InitialRows initial(distribution, rows.seed, rows.name);
  run_row_teams(context, table.rows, table.width,
                FillRows{initial, table, rows.first_row, rows.row_step});
}

}  // namespace cuembed::detail

// A transpose as Python holds it.
#pragma once

#include <optional>

#include "cuembed/detail/engine/transposed.hpp"
#include "cuembed/detail/tables/tables.hpp"
#include "ops/batch.hpp"

namespace cuembed::python {

/// Refuses tables that have no transpose, before its storage is allocated.
void check_transposable(const Call& call, const detail::Tables& tables);

struct BoundTransposed {
  /// Allocates the storage, which the caller then fills.
  BoundTransposed(Call& call, const Batch& batch, const detail::Tables& tables);

  /// The same for a transpose that is made from others, of which `like` is one.
  BoundTransposed(Call& call, Array own_storage, const BoundTransposed& like);

  /// Records an event for the point in its stream at which the transpose is complete.
  void mark_made(const Call& call);
  /// Checks the device, and orders `call` after the one that made the transpose.
  void use_in(Call& call) const;
  /// Checks that the transpose is that of a lone table, or of a table set like `tables`.
  void check_made_for(const Call& call, const detail::Tables& tables) const;
  void check_made_for_lone_table(const Call& call) const;
  /// On a GPU these wait. The second has a count for each table.
  TransposeSummary summary(const Call& call) const;
  detail::SmallVector<std::int64_t> distinct_rows(const Call& call) const;

  /// Checks that `gradient` has the shape of the forward's output, for that width.
  void check_gradient(const Call& call, const Array& gradient, std::int64_t output_width) const;

  Transposed transposed;
  Array storage;
  /// What `TransposedView::factor` points into, if anything.
  Array factor;
  DeviceId device;
  Shape leading_shape;
  /// Known if `forward` made the transpose.
  std::optional<std::int64_t> width;
  std::optional<DType> table_type;
  /// Empty if every entry's weight is 1.
  std::optional<DType> weight_type;

 private:
  gpu::Stream stream_;
  std::optional<gpu::Event> made_;
};

}  // namespace cuembed::python

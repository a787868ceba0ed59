// A transpose as Python holds it.
#pragma once

#include <optional>

#include "cuembed/detail/engine/transposed.hpp"
#include "cuembed/detail/tables/tables.hpp"
#include "ops/batch.hpp"

namespace cuembed::python {

struct Snapshot {
  /// Allocates the storage. `table` is false if the call has none.
  Snapshot(Call& call, const Batch& batch, const Array& table);
  Snapshot(Call& call, const Batch& batch, const detail::Tables& tables);

  /// Notes where in its stream the transpose is complete.
  void mark_made(const Call& call);
  /// Checks the device, and orders `call` after the one that made the transpose.
  void lend_to(Call& call) const;
  /// Refuses the transpose of a set, or with `tables`, that of anything but a set like it.
  void check_made_for(const Call& call, const detail::Tables* tables = nullptr) const;
  /// On a GPU this waits.
  TransposeSummary summary(const Call& call) const;

  /// Checks that `gradient` has the shape of the forward's output, for that width.
  void check_gradient(const Call& call, const Array& gradient, std::int64_t output_width) const;

  Transposed transposed;
  Array storage;
  Place place;
  Shape leading_shape;
  /// Known if `forward` made the transpose.
  std::optional<std::int64_t> width;
  std::optional<DType> table_type;
  /// Empty if every entry's weight is 1.
  std::optional<DType> weight_type;

 private:
  gpu::Stream stream_;
  std::optional<gpu::Mark> made_;
};

}  // namespace cuembed::python

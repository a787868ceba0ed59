// The arguments that say what to look up.
#pragma once

#include <algorithm>

#include "cuembed/detail/tables/tables.hpp"
#include "runtime/arguments.hpp"

namespace cuembed::python {

/// Python passes these as one tuple, in this order.
struct BatchArguments {
  explicit BatchArguments(const nb::tuple& all);

  Argument indices, offsets, mode, weights, padding_idx, bag_ids, batch_size, partial, nan_if_bad;
  /// It may be left out. A set's caller who knows how many indices each feature has can list them,
  /// which spares a dynamic table's lookup a wait.
  nb::handle lengths;

  // `partial` may also be one of these two objects, Python's OPEN_END and ONLY_STARTS.
  bool has_open_end() const { return partial.object.is(nb::handle(Py_Ellipsis)); }
  bool has_only_starts() const { return partial.object.is(nb::handle(Py_NotImplemented)); }
};

/// Imported and checked bags, with the arrays that they point into.
class Batch {
 public:
  /// The mode comes from `tables`. A table set has a bag for each feature and sample.
  Batch(Call& call, const BatchArguments& given, const detail::Tables& tables);

  const Bags& bags() const { return bags_; }
  Mode mode() const { return mode_; }
  const Array& indices() const { return indices_; }
  const Array& weights() const { return weights_; }
  /// The shape of the forward's output, without its last axis.
  Shape leading_shape() const;
  Shape output_shape(std::int64_t width) const;

 private:
  Bags read_layout(Call& call, const BatchArguments& given);
  void check_batch_size(const Call& call, const BatchArguments& given) const;
  std::int64_t bags_per_sample() const { return std::max(features_, 1); }

  Mode mode_;
  /// 0 for a lone table.
  int features_;
  Array indices_;
  Array offsets_or_ids_;
  Array weights_;
  Bags bags_;
};

}  // namespace cuembed::python

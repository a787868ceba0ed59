// What is known of a lookup when JAX traces it. `Problem` in python/cuembed/jax/_arguments.py
// makes these numbers; they size XLA's buffers, and come back to the handlers as attributes.
#pragma once

#include <cstdint>
#include <optional>

#include "cuembed/detail/base/bags.hpp"

namespace cuembed::python::xla {

struct Problem {
  /// `get(name)` gives each number.
  template <class Get>
  explicit Problem(const Get& get)
      : mode(static_cast<Mode>(get("mode"))),
        table(nullptr, static_cast<DType>(get("table_type")), get("rows"), get("width"),
              get("width")),
        nnz(get("nnz")),
        batch(get("batch")),
        has_offsets(get("has_offsets") != 0),
        partial(get("partial") != 0) {
    if (get("weights_type") >= 0) weights_type = static_cast<DType>(get("weights_type"));
    if (get("has_padding") != 0) padding_idx = get("padding_idx");
  }

  Bags bags(InIntegers indices, InIntegers offsets, InFloats weights) const {
    Bags made = has_offsets ? Bags(CsrBags(indices, nnz, offsets, batch))
                            : Bags(FixedBags(indices, batch, batch > 0 ? nnz / batch : 0));
    made.weights = weights;
    made.padding_idx = padding_idx;
    made.partial = partial;
    return made;
  }

  /// Bags without data, for the functions that read only sizes and types.
  Bags outline() const {
    static constexpr std::int64_t never_read = 0;
    return bags(&never_read, &never_read,
                weights_type ? InFloats(&never_read, *weights_type) : InFloats());
  }

  Mode mode;
  /// Only the shape and the type: its data is null.
  InMatrix table;
  std::int64_t nnz;
  std::int64_t batch;
  bool has_offsets;
  bool partial;
  std::optional<DType> weights_type;
  std::optional<std::int64_t> padding_idx;
};

}  // namespace cuembed::python::xla

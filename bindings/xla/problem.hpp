// What is known of a lookup when JAX traces it. `Problem` in python/cuembed/jax/_arguments.py
// makes these numbers; they size XLA's buffers, and come back to the handlers as attributes.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "cuembed/table_set.hpp"
#include "xla/frame.hpp"

namespace cuembed::python::xla {

class Problem {
 public:
  /// `get(name)` gives each number. For a table set, `tables` has five numbers for each table and
  /// `features` two for each feature. For a lone table both are empty.
  template <class Get>
  Problem(const Get& get, const std::vector<std::int64_t>& tables,
          const std::vector<std::int64_t>& features)
      : nnz_(get("nnz")),
        batch_(get("batch")),
        has_offsets_(get("has_offsets") != 0),
        partial_(get("partial") != 0),
        mode_(static_cast<Mode>(get("mode"))) {
    if (get("weights_type") >= 0) weights_type_ = static_cast<DType>(get("weights_type"));
    if (get("has_padding") != 0) padding_idx_ = get("padding_idx");
    if (features.empty()) add_table(get("table_type"), get("rows"), get("width"));
    for (std::size_t i = 0; i + 5 <= tables.size(); i += 5) {
      add_table(tables[i], tables[i + 1], tables[i + 2]);
      paddings_.push_back(tables[i + 3] != 0 ? std::optional(tables[i + 4]) : std::nullopt);
    }
    for (std::size_t i = 0; i + 2 <= features.size(); i += 2) {
      features_.push_back({static_cast<int>(features[i]), static_cast<Mode>(features[i + 1])});
    }
  }

  std::int64_t nnz() const { return nnz_; }
  bool has_offsets() const { return has_offsets_; }
  bool has_weights() const { return weights_type_.has_value(); }
  std::size_t table_count() const { return shapes_.size(); }

  Bags bags(InIntegers indices, InIntegers offsets, InFloats weights) const {
    Bags made = has_offsets_ ? Bags(CsrBags(indices, nnz_, offsets, batch_))
                             : Bags(FixedBags(indices, batch_, batch_ > 0 ? nnz_ / batch_ : 0));
    made.weights = weights;
    made.padding_idx = padding_idx_;
    made.partial = partial_;
    return made;
  }

  /// Bags without data, for the functions that read only sizes and types.
  Bags outline() const {
    return bags(&never_read, &never_read,
                weights_type_ ? InFloats(&never_read, *weights_type_) : InFloats());
  }

  /// The output gradient, without its data.
  InMatrix gradient_outline(const detail::Tables& tables, DType dtype) const {
    const auto lookups = detail::make_lookups(detail::Operation::backward, tables, outline());
    return {nullptr, dtype, lookups.output_rows(), tables.output_columns, tables.output_columns};
  }

  /// The bytes at the start of a call's scratch in which a table set is described. XLA's buffers
  /// may move between calls, so each call describes it anew.
  std::size_t description_bytes() const {
    if (features_.empty()) return 0;
    return detail::round_up<std::size_t>(table_set_bytes(shapes_.size(), features_.size()), 256);
  }

  /// Table number `i`, with its rows in this buffer.
  detail::Table table(std::size_t i, const Operand& buffer) const {
    detail::Table made = shapes_[i];
    if (!made.format.is_quantized) return buffer.matrix();
    made.matrix.data = buffer.data();
    return made;
  }

  /// The tables whose rows are these matrices.
  detail::Tables tables(const std::vector<detail::Table>& all) const {
    detail::Tables made = features_.empty() ? detail::Tables(all[0], mode_)
                                            : detail::Tables(all, features_, paddings_);
    // XLA gives every result memory of its own.
    made.are_known_apart = true;
    return made;
  }

  /// The tables without their rows, for the calls that read none.
  detail::Tables shapes() const { return tables(shapes_); }

 private:
  /// It is aligned as XLA's buffers are, since a plan depends on that.
  alignas(16) static constexpr std::int64_t never_read = 0;

  /// `type` is a `DType` or, counting down from -1, a `Quantization`.
  void add_table(std::int64_t type, std::int64_t rows, std::int64_t width) {
    if (type >= 0) {
      shapes_.emplace_back(InMatrix(&never_read, static_cast<DType>(type), rows, width, width));
    } else {
      shapes_.emplace_back(QuantizedMatrix{reinterpret_cast<const std::uint8_t*>(&never_read),
                                           static_cast<Quantization>(-1 - type), rows, width});
    }
  }

  std::int64_t nnz_;
  /// The bags of all features.
  std::int64_t batch_;
  bool has_offsets_;
  bool partial_;
  std::optional<DType> weights_type_;
  std::optional<std::int64_t> padding_idx_;
  /// That of a lone table.
  Mode mode_;
  std::vector<detail::Table> shapes_;
  std::vector<Feature> features_;
  PaddingIndices paddings_;
};

}  // namespace cuembed::python::xla

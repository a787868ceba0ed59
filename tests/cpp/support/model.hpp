// Sets of tables and optimizers as plain values on the host, with their float64 references.
#pragma once

#include <variant>

#include "cuembed/detail/optim/registry.hpp"
#include "cuembed/detail/tables/tables.hpp"
#include "support/reference.hpp"

namespace cuembed::test {

struct Model {
  std::vector<Dense> tables;
  std::vector<Feature> features;

  bool has(Mode mode) const;
  std::int64_t output_rows(const Batch& batch) const;
  std::int64_t output_width() const;
};

/// Three widths for a model's tables, and how these and the other matrices of its calls lie.
struct Shapes {
  const char* name;
  Integers widths;
  Format format;
};

/// Narrow, odd, misaligned and wide ones; wide is over 512 bytes, and takes several slices.
std::vector<Shapes> awkward_shapes();

/// Four tables and five features, which take these modes in turn and share all but one, which is
/// left unused. Under concat all tables have the last width.
Model random_model(const Shapes& shapes, const std::vector<Mode>& modes);
/// `size` bags for each feature, of very uneven lengths unless they are fixed.
Batch random_batch(const Model& model, Bags::Layout layout, std::int64_t size,
                   std::int64_t hotness);
/// Integers from -2 to 2, whose sums are exact in any order.
Dense whole_numbers(std::int64_t rows, std::int64_t width, Format format, unsigned seed = 1);

struct TableGradient {
  Expected sums;
  /// The rows that were named, ascending.
  Integers rows;
};

/// A gradient for `apply`. Without rows it is dense.
struct Stored {
  Dense values;
  std::optional<Integers> rows = {};
  bool faulty = false;
};

using AnyRule = std::variant<Sgd, Adagrad, RowwiseAdagrad, Adam>;

/// All that an update may change.
struct Trained {
  std::vector<Dense> tables;
  /// One row.
  Dense state;
  std::int64_t steps;
};

bool operator==(const Trained& a, const Trained& b);

namespace reference {

Expected forward(const Model& model, const Batch& batch);
std::vector<TableGradient> backward(const Dense& grad_output, const Model& model,
                                    const Batch& batch);
TableGradient summed(const Stored& stored, const Dense& table);

}  // namespace reference

/// Whether `after` is one update of `before`, rounded to nearest. The gradients must be exact in
/// float32.
testing::AssertionResult is_update(const Trained& after, const Trained& before, const AnyRule& rule,
                                   double lr, const std::vector<TableGradient>& gradients);

}  // namespace cuembed::test

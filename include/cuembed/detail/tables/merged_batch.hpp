// The batches of several transposes as one, whose output is their outputs one below the other.
#pragma once

#include <vector>

#include "cuembed/detail/tables/lookups.hpp"

namespace cuembed::detail {

/// The arrays of the merged batch, in the COO layout.
struct MergedEntries {
  OutIntegers keys;
  std::int32_t* bag_ids;
  OutFloats weights;
};

/// What the host knows of the merged batch.
struct MergedBatch {
  /// Its arrays are not set. Its `weights` only say whether there are any, and their type.
  Lookups lookups;
  TransposeShape shape;

  /// `gradient` is the type of the output gradients.
  MergedBatch(const Tables& tables, const std::vector<Transposed>& all, DType gradient)
      : shape(transpose_shape(tables, 0)) {
    constexpr Operation operation = Operation::transpose;
    if (!all.empty()) shape.dynamic = TransposedAccess::shape(all[0]).dynamic;
    std::int64_t nnz = 0;
    bool has_weights = false;
    for (const Transposed& t : all) {
      const TransposeShape& own = TransposedAccess::shape(t);
      require(own.fingerprint == tables.fingerprint && has_rows_of(t, tables) &&
                  first_table(own.dynamic) == first_table(shape.dynamic) && own.mode != Mode::max,
              operation, "only transposes of the same tables, and not of mode max, can be merged");
      nnz += t.nnz();
      shape.output_rows += own.output_rows;
      shape.has_means = shape.has_means || own.has_means;
      has_weights = has_weights || TransposedAccess::has_weights(t);
    }
    const std::int64_t bags =
        shape.output_rows * (tables.mode() == Mode::concat ? 1 : tables.feature_count());
    check_index_count(operation, nnz);
    require(bags < INT32_MAX, operation, "a call takes fewer than 2^31 - 1 bags, got ", bags);
    lookups = lookup_of_rows(nullptr, nnz, tables.total_rows).with_indices(nullptr);
    lookups.layout = Layout::coo;
    lookups.batch = static_cast<std::int32_t>(bags);
    static constexpr double any_weight = 1;
    if (has_weights) lookups.weights = {&any_weight, common_type(gradient, DType::float32)};
  }

  template <class Memory>
  MergedEntries take(Memory& memory, const Tables& tables) const {
    const std::int64_t weight_bytes = lookups.weights ? size_of(lookups.weights.dtype) : 0;
    return {take_keys(memory, lookups.nnz, tables.total_rows),
            memory.template take<std::int32_t>(lookups.nnz),
            {weight_bytes > 0 ? memory.template take<char>(lookups.nnz * weight_bytes) : nullptr,
             lookups.weights.dtype}};
  }
};

}  // namespace cuembed::detail

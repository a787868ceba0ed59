// How much scratch each operation on tables takes on the GPU. Each function counts the steps of
// its driver in ops/. This is plain C++, so it needs neither nvcc nor a device.
#pragma once

#include "cuembed/detail/cuda/scratch/parts.hpp"
#include "cuembed/detail/cuda/scratch/row_order.hpp"
#include "cuembed/detail/cuda/scratch/table_sort.hpp"
#include "cuembed/detail/tables/cache/lookups.hpp"
#include "cuembed/detail/tables/cache/updates.hpp"
#include "cuembed/detail/tables/dynamic/pass.hpp"
#include "cuembed/detail/tables/merged_batch.hpp"
#include "cuembed/detail/tables/norms.hpp"
#include "cuembed/detail/tables/padded_columns.hpp"
#include "cuembed/detail/tables/stored_grads.hpp"

namespace cuembed::detail::cuda {

/// Whether a set's output, or its gradient, of `rows` rows goes through the padded form. It does if
/// its own columns would cost more in narrow loads than the copy and the extra launches do.
inline bool pads_columns(AlignmentTuning tuning, const Tables& tables, const PartsShape& shape,
                         bool is_forward, std::int64_t rows) {
  // The copy finds a column's feature by a search, which needs the features in the output's order.
  if (!tables.is_set() || tables.is_reordered) return false;
  const double bytes =
      static_cast<double>(rows) * static_cast<double>(tables.padded_columns * shape.element_bytes);
  return narrow_load_cost(shape, is_forward, tables.column_access_width, widest_access_of(shape)) >
             tuning.split_cost + tuning.padding_cost * bytes &&
         (rows / CopyColumns::rows_each + 1) * tables.padded_columns <= INT32_MAX;
}

/// Scratch allows for the padded form whenever any GPU might use it. It ignores the cost of the
/// copy, so that what is enough for one batch is enough for every smaller one.
inline AlignmentTuning most_eager_alignment() {
  AlignmentTuning least{INT32_MAX, 0};
  for (const Tuning& tuning : tuning_table()) {
    least.split_cost = std::min(least.split_cost, tuning.alignment.split_cost);
  }
  return least;
}

/// Scratch is sized before the output's type is known. It allows for the type of the sums.
inline DType widest_padded_type(const Tables& tables) {
  return common_type(tables.dtype, DType::float32);
}

inline bool pads_output(AlignmentTuning tuning, const Tables& tables, const TableLookups& lookups,
                        DType out) {
  const auto gains = [&](const FormatGroup& group) {
    // Quantized rows take wide loads however the output is aligned.
    return !group.format.is_quantized &&
           pads_columns(tuning, tables, feature_parts(tables, group, lookups.items()), true,
                        lookups.batch);
  };
  return tables.is_set() && size_of(out) <= size_of(widest_padded_type(tables)) &&
         std::any_of(tables.formats.begin(), tables.formats.end(), gains);
}

inline void count_pooling(Arena& arena, const Tables& tables, const TableLookups& lookups) {
  if (!tables.is_set()) {
    RowShape row = checked_row_shape(Operation::forward, tables.tables[0].matrix);
    if (tables.has_quantized) row = {tables.quantized_columns, row.element_bytes, true};
    return count_pooling(arena, lookups.all, tables.mode(), row);
  }
  const std::size_t lasting = arena.mark();
  const DType type = widest_padded_type(tables);
  if (pads_output(most_eager_alignment(), tables, lookups, type)) {
    take_padded(arena, tables, {nullptr, type, lookups.batch, 0, 0}, false);
  }
  for (const FormatGroup& group : tables.formats) {
    const PartsShape shape = feature_parts(tables, group, lookups.items());
    if (tables.has_one_pooled_feature()) {
      // Such a feature always goes by chunk, even if its bags are fixed.
      Lookups bags = lookups.all;
      bags.layout = Layout::csr;
      count_pooling(arena, bags, tables.mode(),
                    {shape.total_width, shape.element_bytes, shape.is_quantized});
      continue;
    }
    count_parts<Sum>(arena, shape, Pass::forward);
    if (group.modes.has(Mode::mean)) count_parts<SumAndTotal>(arena, shape, Pass::forward);
    if (group.modes.has(Mode::max)) count_parts<Max>(arena, shape, Pass::forward);
  }
  arena.rewind(lasting);
}

inline void count_ids(Arena& arena, const Tables& tables, const TableLookups& lookups, IdUse use) {
  if (tables.dynamic) arena.rewind(take_id_pass(arena, tables, lookups, use).lasting);
}

inline void count_resolving(Arena& arena, const Tables& tables, const TableLookups& lookups,
                            Purpose purpose) {
  if (!tables.caches.empty()) take_cache_pass(arena, tables, lookups, purpose);
}

inline void count_sorting(Arena& arena, const Tables& tables, const Lookups& lookups) {
  const std::size_t lasting = arena.mark();
  if (tables.is_set()) take_keys(arena, lookups.nnz, tables.total_rows);
  if (tables.modes.has(Mode::mean)) count_bag_sums(arena, lookups);
  count_sort_by_row(arena, lookups, tables.mode());
  for (const Tuning& tuning : tuning_table()) {
    if (!repays_table_sort(tuning.table_sort, tables, lookups)) continue;
    arena.rewind(lasting);
    count_details(arena, lookups, tables.mode());
    take_table_sort_scratch(arena, tables, lookups.nnz);
  }
}

/// A set's small sort runs beside its pooling, so the two cannot share their scratch.
inline void count_overlapped_sort(Arena& arena, const Tables& tables, const TableLookups& lookups) {
  const std::size_t lasting = arena.mark();
  Arena pooling;
  count_pooling(pooling, tables, lookups);
  for (const Tuning& tuning : tuning_table()) {
    Lookups bags = lookups.all;
    bags.nnz = bags.expected_nnz = std::min(bags.nnz, tuning.overlap.max_set_keys);
    arena.rewind(lasting + pooling.bytes_needed());
    count_sorting(arena, tables, bags);
  }
  arena.rewind(lasting);
}

inline std::size_t forward_scratch(const Tables& tables, const Bags& bags, bool transposes) {
  const TableLookups lookups = make_lookups(Operation::forward, tables, bags);
  Arena arena;
  count_grouping(arena, lookups.all);
  count_ids(arena, tables, lookups, transposes ? IdUse::train : IdUse::find);
  count_resolving(arena, tables, lookups, Purpose::forward);
  if (transposes && tables.is_set()) count_overlapped_sort(arena, tables, lookups);
  count_pooling(arena, tables, lookups);
  if (transposes) count_sorting(arena, tables, lookups.all);
  return arena.bytes_needed();
}

inline std::size_t transpose_scratch(const Tables& tables, const Bags& bags) {
  const TableLookups lookups = make_lookups(Operation::transpose, tables, bags);
  Arena arena;
  if (tables.is_set() || tables.mode() == Mode::mean) count_grouping(arena, lookups.all);
  count_ids(arena, tables, lookups, IdUse::find);
  count_sorting(arena, tables, lookups.all);
  return arena.bytes_needed();
}

inline std::size_t weights_grad_scratch(const Tables& tables, const Bags& bags) {
  const TableLookups lookups = make_lookups(Operation::weights_grad, tables, bags);
  const bool has_means = tables.modes.has(Mode::mean);
  Arena arena;
  if (has_means || tables.is_set()) count_grouping(arena, lookups.all);
  count_ids(arena, tables, lookups, IdUse::find);
  count_resolving(arena, tables, lookups, Purpose::peek);
  if (has_means) {
    arena.take<double>(lookups.all.nnz);
    arena.take<double>(lookups.all.batch);
    arena.take<double>(lookups.all.batch);
    if (tables.is_set()) take_keys(arena, lookups.all.nnz, tables.total_rows);
    count_bag_sums(arena, lookups.all);
  }
  const auto repays = [&](const Tuning& tuning) {
    return repays_row_order(tuning, tables, lookups.all);
  };
  if (std::any_of(tuning_table().begin(), tuning_table().end(), repays))
    count_row_order(arena, lookups.all);
  return arena.bytes_needed();
}

inline std::size_t prefetch_scratch(const Tables& cached, const Bags& bags) {
  Arena arena;
  count_resolving(arena, cached, make_lookups(Operation::prefetch, cached, bags),
                  Purpose::prefetch);
  return arena.bytes_needed();
}

/// Counts what `with_gradient_source` takes, and returns the parts that read that source.
inline PartsShape count_gradient_source(Arena& arena, Operation operation, const Tables& tables,
                                        InMatrix grad_output, std::int64_t nnz) {
  check_index_count(operation, nnz);
  if (!tables.is_set()) checked_row_shape(operation, tables.tables[0].matrix);
  const PartsShape shape = table_parts(tables, grad_output.dtype, nnz);
  if (pads_columns(most_eager_alignment(), tables, shape, false, grad_output.rows)) {
    take_padded(arena, tables, grad_output, true);
  }
  return shape;
}

inline std::size_t backward_scratch(const Tables& tables, InMatrix grad_output, std::int64_t nnz) {
  if (!tables.is_set()) return runs_scratch(grad_output, nnz);
  Arena arena;
  const PartsShape shape =
      count_gradient_source(arena, Operation::backward, tables, grad_output, nnz);
  arena.take<CompressedGrad>(shape.count);
  count_parts<Sum>(arena, shape, Pass::backward);
  return arena.bytes_needed();
}

inline std::size_t squared_norms_scratch(const Tables& tables, InMatrix grad_output,
                                         std::int64_t nnz) {
  Arena arena;
  const NormScratch own = take_norm_scratch(arena, tables, nnz);
  count_parts<Sum>(arena,
                   count_gradient_source(arena, Operation::backward, tables, grad_output, nnz),
                   Pass::norms);
  count_bag_sums(arena, own.entries_by_table(tables, nullptr));
  return arena.bytes_needed();
}

inline std::size_t merge_scratch(const Tables& tables, const MergedBatch& merged) {
  Arena arena;
  merged.take(arena, tables);
  count_sort_by_row(arena, merged.lookups, Mode::sum);
  return arena.bytes_needed();
}

inline std::size_t step_scratch(const Tables& tables, InMatrix grad_output, std::int64_t nnz) {
  Arena arena;
  const PartsShape shape = count_gradient_source(arena, Operation::step, tables, grad_output, nnz);
  if (!tables.caches.empty()) take_targets(arena, nnz);
  count_update(arena, shape);
  return arena.bytes_needed();
}

/// The tables are not given, so this allows for a set, with caches, and with 64-bit keys.
inline std::size_t apply_scratch(const SmallVector<StoredGrad>& grads) {
  if (grads.size() == 0) return 0;
  const StoredBatch batch(grads);
  PartsShape shape{static_cast<int>(grads.size()), 0, 0, size_of(grads[0].values.dtype), batch.nnz};
  shape.sizes = batch.sizes.data();
  for (const StoredGrad& grad : grads) {
    shape.total_width += checked_row_shape(Operation::apply, grad.values).width;
    shape.max_width = std::max(shape.max_width, grad.values.width);
  }
  const Lookups rows = lookup_of_rows(nullptr, batch.nnz, 0);
  TransposeShape transposed;
  transposed.tables = shape.count;
  Arena arena;
  arena.take<StoredPart>(shape.count);
  lay_out_transposed(arena, rows, transposed);
  const std::size_t lasting = arena.mark();
  take_keys(arena, batch.nnz, INT64_MAX);
  count_sort_by_row(arena, rows, Mode::sum);
  arena.rewind(lasting);
  take_targets(arena, batch.nnz);
  count_update(arena, shape);
  return arena.bytes_needed();
}

}  // namespace cuembed::detail::cuda

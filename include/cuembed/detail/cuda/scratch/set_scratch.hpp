// The scratch of the calls on sets of tables, and of updates. Plain C++, as scratch.hpp is.
#pragma once

#include <vector>

#include "cuembed/detail/cuda/scratch/scratch.hpp"
#include "cuembed/detail/engine/parts.hpp"
#include "cuembed/detail/tables/cache/lookups.hpp"
#include "cuembed/detail/tables/cache/updates.hpp"

namespace cuembed::detail::cuda {

/// The device shares `blocks` out among the parts, and gives each at least one for each slice.
struct PartsPlan {
  PartsShape shape;
  int slice_bytes;
  int blocks;
  /// A pass that only sums squares: one block takes all of a chunk's slices in turn.
  bool is_serial;

  /// The slices that count as one, when the blocks are shared out.
  CUEMBED_HD int slices_at_once() const { return is_serial ? 8 : 1; }
};

inline PartsPlan plan_parts(ChunkWork work, const PartsShape& shape, bool is_serial = false) {
  if (is_serial) work.tuning.waves = 1;
  const auto mean_width = ceil_div<std::int64_t>(shape.total_width, shape.count);
  const RowShape mean{round_up<std::int64_t>(mean_width, 16 / shape.element_bytes),
                      shape.element_bytes, shape.is_quantized};
  return {shape, mean.slice_scale() * work.tuning.slice_bytes,
          static_cast<int>(plan_chunks(work, shape.items, mean).all_blocks()), is_serial};
}

inline PartsPlan plan_features(const Tuning& tuning, const PartsShape& shape) {
  return plan_parts({tuning.features, tuning.multiprocessors}, shape);
}

inline PartsPlan plan_gradients(const Tuning& tuning, const PartsShape& shape) {
  return plan_parts({tuning.backward, tuning.multiprocessors}, shape);
}

/// Room for any kernel's description of a part.
struct alignas(16) JobSpace {
  char bytes[640];
};

template <class State>
struct PartsScratch {
  JobSpace* jobs;
  std::uint32_t* block_ends;
  Carries<State> carries;
  void* squares;
};

/// For states of N columns. It is handed out again afterwards, so launch what uses it at once.
template <class State, class Memory>
PartsScratch<State> borrow_parts_scratch(Memory& memory, const PartsPlan& plan, int columns) {
  const PartsShape& shape = plan.shape;
  const std::int64_t block_columns = std::min<std::int64_t>(
      shape.max_width, plan.slices_at_once() * plan.slice_bytes / shape.element_bytes);
  const std::int64_t states = (plan.blocks * block_columns + shape.total_width) / columns;
  const std::size_t lasting = memory.mark();
  const PartsScratch<State> scratch{
      memory.template take<JobSpace>(shape.count),
      memory.template take<std::uint32_t>(shape.count),
      {memory.template take<State>(states), memory.template take<State>(states),
       memory.template take<std::uint32_t>(plan.blocks + shape.count), 0},
      memory.template take<char>(plan.is_serial ? shape.items * std::max(shape.element_bytes, 4)
                                                : 0)};
  memory.rewind(lasting);
  return scratch;
}

/// For `make_plan(tuning, shape, arguments...)` on any device.
template <template <class> class Reducer, class MakePlan, class... Arguments>
void count_parts(Arena& arena, const MakePlan& make_plan, const PartsShape& shape,
                 Arguments... arguments) {
  for (const Tuning& tuning : tuning_table()) {
    const PartsPlan plan = make_plan(fit_tuning(tuning, any_multiprocessors), shape, arguments...);
    if (shape.element_bytes == 8) {
      borrow_parts_scratch<typename Reducer<double>::template State<1>>(arena, plan, 1);
    } else {
      borrow_parts_scratch<typename Reducer<float>::template State<1>>(arena, plan, 1);
    }
  }
}

/// A row-wise rule wants `whole_rows` in one slice, and otherwise sums their `squares` beforehand.
enum class UpdatePass : std::uint8_t { slices, whole_rows, squares };

inline PartsPlan plan_update(const Tuning& tuning, const PartsShape& shape, UpdatePass pass) {
  PartsPlan plan =
      plan_parts({tuning.update, tuning.multiprocessors, true}, shape, pass == UpdatePass::squares);
  if (pass != UpdatePass::slices) plan.slice_bytes = 16 * warp_lanes;
  return plan;
}

inline void count_update(Arena& arena, const PartsShape& shape) {
  count_parts<Sum>(arena, plan_update, shape, UpdatePass::whole_rows);
  // Misaligned rows take a lane for each column.
  if (shape.max_width > warp_lanes) {
    count_parts<Sum>(arena, plan_update, shape, UpdatePass::squares);
  }
}

inline std::size_t set_scratch(const SetLayout& layout, const Bags& bags, bool pools,
                               bool transposes) {
  const SetFacts& set = SetAccess::of(layout);
  const SetLookups lookups =
      make_set_lookups(pools ? Operation::forward : Operation::transpose, set, bags);
  Arena arena;
  count_grouping(arena, lookups.all);
  if (pools) {
    if (!set.caches.empty()) take_cache_pass(arena, set, lookups, Purpose::forward);
    const PartsShape shape = feature_parts(set, lookups.items());
    count_parts<Sum>(arena, plan_features, shape);
    if (set.has(Mode::mean)) count_parts<SumAndTotal>(arena, plan_features, shape);
    if (set.has(Mode::max)) count_parts<Max>(arena, plan_features, shape);
  }
  if (transposes) {
    take_keys(arena, lookups.all.nnz, set.total_rows);
    if (set.has(Mode::mean)) count_bag_sums(arena, lookups.all);
    count_sort_by_row(arena, lookups.all, set.has(Mode::max) ? Mode::max : Mode::sum);
  }
  return arena.bytes_needed();
}

/// What a call on a lone table takes more because of its cache.
inline std::size_t cache_scratch(const SetLayout& layout, const Bags& bags, Purpose purpose) {
  const SetFacts& set = SetAccess::of(layout);
  const Lookups lookups = make_lookups(Operation::forward, bags, Mode::sum, 0);
  Arena arena;
  take_cache_pass(arena, set, lone_lookups(set, lookups), purpose);
  return arena.bytes_needed();
}

inline PartsShape checked_table_parts(Operation operation, const SetLayout& layout,
                                      InMatrix gradient, std::int64_t nnz) {
  check_index_count(operation, nnz);
  const SetFacts& set = SetAccess::of(layout);
  checked_row_shape(operation, set.tables[0].matrix);
  return table_parts(set, gradient, nnz);
}

inline std::size_t set_backward_scratch(const SetLayout& layout, InMatrix grad_output,
                                        std::int64_t nnz) {
  const PartsShape shape = checked_table_parts(Operation::backward, layout, grad_output, nnz);
  Arena arena;
  arena.take<CompressedGrad>(shape.count);
  count_parts<Sum>(arena, plan_gradients, shape);
  return arena.bytes_needed();
}

inline std::size_t step_scratch(const SetLayout& layout, InMatrix grad_output, std::int64_t nnz) {
  const PartsShape shape = checked_table_parts(Operation::step, layout, grad_output, nnz);
  Arena arena;
  if (!SetAccess::of(layout).caches.empty()) take_places(arena, nnz);
  count_update(arena, shape);
  return arena.bytes_needed();
}

inline std::size_t apply_scratch(const std::vector<StoredGrad>& grads) {
  Arena arena;
  arena.take<std::int32_t>(1);
  const std::size_t lasting = arena.mark();
  for (const StoredGrad& grad : grads) {
    const Lookups rows = stored_rows(grad, 0);
    if (!grad.rows) arena.take<std::int32_t>(rows.nnz);
    lay_out_transposed(arena, rows, {});
    count_sort_by_row(arena, rows, Mode::sum);
    take_places(arena, rows.nnz);
    count_update(arena, checked_table_parts(Operation::apply, SetLayout::of_one(grad.values),
                                            grad.values, rows.nnz));
    arena.rewind(lasting);
  }
  return arena.bytes_needed();
}

}  // namespace cuembed::detail::cuda

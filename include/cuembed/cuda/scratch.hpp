// How much scratch each operation takes on the GPU. Plain C++, so it needs neither nvcc nor a
// device.
#pragma once

#include <cstddef>

#include "cuembed/core/arena.hpp"
#include "cuembed/core/reducers.hpp"
#include "cuembed/cuda/plan.hpp"

namespace cuembed::detail::cuda {

/// What each block of the sort tells the others between its phases.
struct BlockTally {
  std::uint32_t runs;
  std::uint32_t entries;
  std::uint32_t faulty;
};

/// The sort ends in the caller's two arrays, and alternates between them and the two here.
struct SortScratch {
  std::uint32_t* keys;
  std::uint32_t* values;
  std::uint32_t* digit_counts;
  BlockTally* tallies;
};

template <class Memory>
SortScratch take_sort_scratch(Memory& memory, std::int64_t count) {
  const std::int64_t blocks = std::clamp<std::int64_t>(count, 1, sort_max_blocks);
  return {memory.template take<std::uint32_t>(count), memory.template take<std::uint32_t>(count),
          memory.template take<std::uint32_t>(blocks << sort_digit_bits),
          memory.template take<BlockTally>(blocks)};
}

/// COO bags sorted by bag id.
struct GroupedBags {
  std::uint32_t* bags;
  std::uint32_t* order;
  std::int32_t* offsets;
};

template <class Memory>
GroupedBags take_grouped_bags(Memory& memory, const Lookups& lookups) {
  return {memory.template take<std::uint32_t>(lookups.nnz),
          memory.template take<std::uint32_t>(lookups.nnz),
          memory.template take<std::int32_t>(std::int64_t{lookups.batch} + 1)};
}

/// Unfinished segments at the two ends of each of several chunks, in `pieces` states each.
template <class State>
struct Carries {
  /// The part of the first segment that ends in the chunk.
  State* heads;
  /// What follows the last end in the chunk, or all of it if no segment ends there.
  State* tails;
  /// The segment of each head, or `no_segment`.
  std::uint32_t* segments;
  int pieces;
};

template <class State, class Memory>
Carries<State> take_carries(Memory& memory, const ReducePlan& plan, int pieces) {
  if (!plan.has_carries()) return {};
  const std::int64_t states = std::int64_t{plan.blocks} * pieces;
  return {memory.template take<State>(states), memory.template take<State>(states),
          memory.template take<std::uint32_t>(plan.blocks), pieces};
}

/// States of single columns take the most room, so they bound every load width.
template <template <class> class Reducer>
void count_carries(Arena& arena, const ReducePlan& plan, RowShape row) {
  const auto width = static_cast<int>(row.width);
  if (row.element_bytes == 8) {
    take_carries<typename Reducer<double>::template State<1>>(arena, plan, width);
  } else {
    take_carries<typename Reducer<float>::template State<1>>(arena, plan, width);
  }
}

inline void count_grouping(Arena& arena, const Lookups& lookups) {
  if (lookups.layout != Layout::coo) return;
  take_grouped_bags(arena, lookups);
  take_sort_scratch(arena, lookups.nnz);
}

inline void count_bag_sums(Arena& arena, const Lookups& lookups) {
  constexpr RowShape one_double{1, 8};
  count_carries<SumAndTotal>(arena, plan_reduce(Tuning{}, lookups, one_double), one_double);
}

inline void count_sort_by_row(Arena& arena, const Lookups& lookups) {
  if (lookups.layout == Layout::csr) arena.take<std::uint32_t>(lookups.nnz);
  take_sort_scratch(arena, lookups.nnz);
}

inline RowShape checked_row_shape(Operation operation, InMatrix m) {
  require(m.width >= 1 && m.width <= 1 << 30, operation, "the width is ", m.width,
          ", expected 1 to 2^30");
  return {m.width, size_of(m.dtype)};
}

inline std::size_t forward_scratch(InMatrix table, const Bags& bags, Mode mode, bool transposes) {
  const Lookups lookups = make_lookups(Operation::forward, bags, mode, 0);
  const RowShape row = checked_row_shape(Operation::forward, table);
  const ReducePlan plan = plan_reduce(Tuning{}, lookups, row);
  Arena arena;
  count_grouping(arena, lookups);
  if (mode == Mode::max) {
    count_carries<Max>(arena, plan, row);
  } else {
    count_carries<SumAndTotal>(arena, plan, row);
  }
  if (transposes && mode == Mode::mean) count_bag_sums(arena, lookups);
  if (transposes) count_sort_by_row(arena, lookups);
  return arena.bytes_needed();
}

inline std::size_t transpose_scratch(const Bags& bags, Mode mode) {
  const Lookups lookups = make_lookups(Operation::transpose, bags, mode, 0);
  Arena arena;
  if (mode == Mode::mean) {
    count_grouping(arena, lookups);
    count_bag_sums(arena, lookups);
  }
  count_sort_by_row(arena, lookups);
  return arena.bytes_needed();
}

inline std::size_t backward_scratch(InMatrix grad_output, std::int64_t nnz) {
  require(nnz >= 0 && nnz <= INT32_MAX, Operation::backward, "nnz is ", nnz,
          ", expected 0 to 2^31 - 1");
  const RowShape row = checked_row_shape(Operation::backward, grad_output);
  Arena arena;
  count_carries<Sum>(arena, plan_reduce(Tuning{}.backward, nnz, 0, row), row);
  return arena.bytes_needed();
}

inline std::size_t weights_grad_scratch(const Bags& bags, Mode mode) {
  const Lookups lookups = make_lookups(Operation::weights_grad, bags, mode, 0);
  Arena arena;
  if (mode == Mode::mean) {
    arena.take<double>(lookups.nnz);
    arena.take<double>(lookups.batch);
    arena.take<double>(lookups.batch);
    count_grouping(arena, lookups);
    count_bag_sums(arena, lookups);
  }
  return arena.bytes_needed();
}

}  // namespace cuembed::detail::cuda

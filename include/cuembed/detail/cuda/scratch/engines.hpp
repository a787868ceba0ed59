// The scratch of the sort and of the gather-reduce engine. This is plain C++, so that it can be
// sized without nvcc or a device.
#pragma once

#include <cstddef>

#include "cuembed/detail/base/arena.hpp"
#include "cuembed/detail/cuda/reduce/plan.hpp"
#include "cuembed/detail/engine/reducers.hpp"

namespace cuembed::detail::cuda {

struct Digit {
  int shift;
  std::uint32_t mask;

  CUEMBED_HD std::uint32_t of(std::uint32_t key) const { return (key >> shift) & mask; }
};

/// The passes that cover a key's bits, with digits of equal width.
struct Passes {
  int count;
  int bits;

  CUEMBED_HD explicit Passes(int key_bits)
      : count(key_bits > 0 ? ceil_div(key_bits, sort_digit_bits) : 1),
        bits(ceil_div(key_bits, count)) {}

  CUEMBED_HD Digit digit(int pass) const { return {pass * bits, (1U << bits) - 1U}; }
};

/// What each block of the sort tells the others between its phases.
struct alignas(8) BlockSummary {
  std::uint32_t runs;
  std::uint32_t faulty;
};

/// A digit histogram for each block, and one for each group of blocks.
inline constexpr int sort_histogram_words = (phase_max_blocks + sort_group_blocks) * sort_digits;

/// The sort ends in the caller's two arrays, and alternates between them and the two here.
struct SortScratch {
  std::uint32_t* keys;
  std::uint32_t* values;
  /// Two sets of `sort_histogram_words`.
  std::uint32_t* histograms;
  BlockSummary* summaries;
};

template <class Memory>
SortScratch take_sort_scratch(Memory& memory, std::int64_t count) {
  return {memory.template take<std::uint32_t>(count), memory.template take<std::uint32_t>(count),
          memory.template take<std::uint32_t>(2 * sort_histogram_words),
          memory.template take<BlockSummary>(phase_max_blocks)};
}

/// What the sort looks up by an entry's position, in one read.
struct alignas(8) EntryDetails {
  std::uint32_t bag;
  float weight;
};

/// COO bags sorted by bag id.
struct GroupedBags {
  std::uint32_t* order;
  std::int32_t* offsets;
  // These two last only while that sort runs.
  std::uint32_t* bags;
  SortScratch sort;
};

template <class Memory>
GroupedBags take_grouped_bags(Memory& memory, const Lookups& lookups) {
  GroupedBags grouped{};
  grouped.order = memory.template take<std::uint32_t>(lookups.nnz);
  grouped.offsets = memory.template take<std::int32_t>(std::int64_t{lookups.batch} + 1);
  const std::size_t lasting = memory.mark();
  grouped.bags = memory.template take<std::uint32_t>(lookups.nnz);
  grouped.sort = take_sort_scratch(memory, lookups.nnz);
  memory.rewind(lasting);
  return grouped;
}

/// Unfinished segments at the two ends of each of several chunks, in `pieces` states each.
template <class State>
struct Carries {
  /// The chunk's partial result for the first segment that ends in it.
  State* heads;
  /// The partial result after the last end in the chunk, or of all of it if no segment ends there.
  State* tails;
  /// For each block, and so for each slice, the segment of its head, `no_head` or `no_segment`.
  std::uint32_t* segments;
  int pieces;
};

template <class State, class Memory>
Carries<State> take_carries(Memory& memory, const SlicedGrid& grid, int pieces) {
  const std::int64_t states = std::int64_t{grid.blocks} * pieces;
  return {memory.template take<State>(states), memory.template take<State>(states),
          memory.template take<std::uint32_t>(grid.all_blocks()), pieces};
}

/// Counts the carries for the most blocks that `grid_under(tuning)` gives on any device. States of
/// single columns take the most room, so they bound every load width.
template <template <class> class Reducer, class GridUnder>
void count_carries(Arena& arena, RowShape row, const GridUnder& grid_under) {
  SlicedGrid grid{lane_bits_for(warp_lanes)};
  for (const Tuning& tuning : tuning_table()) {
    const SlicedGrid own = grid_under(fit_tuning(tuning, any_multiprocessors));
    grid.blocks = std::max(grid.blocks, own.blocks);
    // Backward may halve its slices.
    grid.lane_bits = std::clamp(own.lane_bits - 1, 0, grid.lane_bits);
  }
  const auto width = static_cast<int>(row.width);
  grid.cut_row(width);
  if (row.element_bytes == 8) {
    take_carries<typename Reducer<double>::template State<1>>(arena, grid, width);
  } else {
    take_carries<typename Reducer<float>::template State<1>>(arena, grid, width);
  }
}

template <template <class> class Reducer>
void count_bag_carries(Arena& arena, const Lookups& lookups, RowShape row) {
  count_carries<Reducer>(arena, row, [&](const Tuning& tuning) {
    return plan_by_segment(tuning, lookups, row) ? SlicedGrid{}
                                                 : plan_bag_chunks(tuning, lookups, row);
  });
}

inline void count_pooling(Arena& arena, const Lookups& lookups, Mode mode, RowShape row) {
  if (mode == Mode::max) {
    count_bag_carries<Max>(arena, lookups, row);
  } else if (mode == Mode::mean) {
    count_bag_carries<SumAndTotal>(arena, lookups, row);
  } else {
    count_bag_carries<Sum>(arena, lookups, row);
  }
}

inline void count_grouping(Arena& arena, const Lookups& lookups) {
  if (lookups.layout == Layout::coo) take_grouped_bags(arena, lookups);
}

inline void count_bag_sums(Arena& arena, const Lookups& lookups) {
  count_bag_carries<SumAndTotal>(arena, lookups, {1, sizeof(double)});
}

inline void count_details(Arena& arena, const Lookups& lookups, Mode mode) {
  if (lookups.weights || mode == Mode::max) arena.take<EntryDetails>(lookups.nnz);
}

inline void count_sort_by_row(Arena& arena, const Lookups& lookups, Mode mode) {
  count_details(arena, lookups, mode);
  take_sort_scratch(arena, lookups.nnz);
}

inline RowShape checked_row_shape(Operation operation, InMatrix m) {
  check_dtype(operation, "the matrix", m.dtype);
  require(m.width >= 1 && m.width <= 1 << 30, operation, "the width is ", m.width,
          ", expected 1 to 2^30");
  return {m.width, size_of(m.dtype)};
}

/// For a gather-reduce over the runs of `nnz` sorted entries, as a lone table's backward is.
inline std::size_t runs_scratch(InMatrix grad_output, std::int64_t nnz) {
  check_index_count(Operation::backward, nnz);
  const RowShape row = checked_row_shape(Operation::backward, grad_output);
  Arena arena;
  count_carries<Sum>(arena, row,
                     [&](const Tuning& tuning) { return plan_run_chunks(tuning, nnz, 0, row); });
  return arena.bytes_needed();
}

}  // namespace cuembed::detail::cuda

// How a search is cut into passes that fit its scratch. Plain C++, so that scratch can be sized.
//
// A pass scores a batch of queries against a segment of the rows, and keeps only the best score of
// each group of adjacent rows. A query's best k rows lie in its best k groups, so those are scored
// again. The work thus depends on the shapes, and hardly on the data. Where k is a large part of
// the rows, a group is one row, and nothing is scored twice.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "cuembed/detail/base/arena.hpp"
#include "cuembed/detail/cuda/tuning/top_k_tuning.hpp"
#include "cuembed/detail/tables/search/search.hpp"

namespace cuembed::detail::cuda {

/// A thread scores up to 8 adjacent rows, and a group of several rows has at least as many.
inline constexpr int least_run_bits = 3;
/// Prepared queries are padded with zeros to a multiple of this many columns.
inline constexpr int query_padding = 32;

/// Whether the products run on tensor cores. They are exact there only for 16-bit factors.
inline bool uses_tensor_cores(const Search& search) {
  return search.table.bits() == 16 && search.queries.dtype == search.table.format.dtype;
}

/// The queries that a block scores together, in a batch of this size.

inline int query_tile(bool on_tensor_cores, std::int64_t batch) {
  if (on_tensor_cores) return batch <= 16 ? 16 : (batch <= 64 ? 64 : 128);
  return batch == 1 ? 1 : (batch <= 24 ? 8 : 64);
}

struct TopKPlan {
  /// The most queries and positions of a pass, and the most results of a round.
  int batch = 1;
  std::uint32_t segment = 0;
  int k = 0;
  int group_bits = 0;
  /// A warp scores a tile of 32 rows at a time, which has a run of adjacent rows from each of 1, 2
  /// or 4 groups.
  int run_bits = 5;

  /// The groups of this many positions. There is room for the keys of a whole last run.
  CUEMBED_HD std::uint32_t groups(std::uint32_t positions) const {
    return (positions + (1U << group_bits) - 1) >> group_bits;
  }
  CUEMBED_HD std::int64_t key_stride() const { return round_up<std::int64_t>(groups(segment), 32); }
  /// A few more groups than k may be chosen, which often spares the selection a step.
  CUEMBED_HD int most_chosen() const { return group_bits == 0 ? 0 : k + k / 8 + 8; }
  /// The rows of a query's chosen groups.
  CUEMBED_HD std::int64_t finalist_stride() const {
    return std::int64_t{most_chosen()} << group_bits;
  }
};

/// What is kept for each query of a pass, from one kernel to the next.
struct QueryState {
  /// The round takes only ranks below this one, and the pass only those from `floor` on.
  Rank ceiling;
  Rank floor;
  float inverse_norm;
  std::uint32_t finalists;
};

struct TopKScratch {
  /// Aligned and padded, as floats unless tensor cores take them.
  std::uint8_t* queries;
  std::int64_t query_pitch;
  QueryState* states;
  /// A word for each 32 positions and each query, in that order, with a bit for each exclusion.
  std::uint32_t* excluded;
  /// For each query: each group's best key, the k best groups, those of their rows that reach the
  /// floor, and the best k ranks of the segments so far.
  ScoreKey* keys;
  std::uint32_t* chosen;
  Rank* finalists;
  Rank* kept;
};

/// `allocator` is a context, or an `Arena` that counts.
template <class Allocator>
TopKScratch take_scratch(Allocator& allocator, const Search& search, const TopKPlan& plan) {
  const std::int64_t batch = plan.batch;
  const std::int64_t pitch = round_up<std::int64_t>(search.queries.width, query_padding) *
                             (uses_tensor_cores(search) ? 2 : 4);
  const std::int64_t words = search.has_exclusions ? ceil_div<std::int64_t>(plan.segment, 32) : 0;
  return {allocator.template take<std::uint8_t>(batch * pitch),
          pitch,
          allocator.template take<QueryState>(batch),
          allocator.template take<std::uint32_t>(round_up<std::int64_t>(batch * words, 4)),
          allocator.template take<ScoreKey>(batch * plan.key_stride()),
          allocator.template take<std::uint32_t>(batch * plan.most_chosen()),
          allocator.template take<Rank>(batch * plan.finalist_stride()),
          allocator.template take<Rank>(plan.segment < search.positions ? batch * plan.k : 0)};
}

inline std::int64_t scratch_of(const Search& search, const TopKPlan& plan) {
  Arena arena;
  take_scratch(arena, search, plan);
  return static_cast<std::int64_t>(arena.bytes_needed());
}

/// A model of the microseconds that the search takes.
inline double estimate_time(const TopKTuning& tuning, const Search& search, const TopKPlan& plan) {
  const bool on_tensor_cores = uses_tensor_cores(search);
  const double batch = plan.batch;
  const double rows = std::max(plan.segment, 1U);
  const double group = 1 << plan.group_bits;
  const auto row_bytes = static_cast<double>(search.table.code_bytes() + 16);
  const double tile = query_tile(on_tensor_cores, plan.batch);
  const double tiles = std::ceil(batch / tile);

  // A block takes whole groups, so large groups may leave multiprocessors idle.
  const double unit_rows = 32 * tuning.scoring.warps * std::max(group / (1 << plan.run_bits), 1.0);
  const double waves = std::ceil(std::ceil(rows / unit_rows) * tiles / tuning.resident_blocks);
  const double products = waves * tuning.resident_blocks * unit_rows * tile *
                          static_cast<double>(search.queries.width + query_padding);
  const double key_bytes = rows / group * sizeof(ScoreKey);
  const double scoring =
      batch * key_bytes / tuning.written_key_bytes +
      std::max({rows * row_bytes / tuning.memory_bytes,
                products / (on_tensor_cores ? tuning.tensor_products : tuning.plain_products),
                unit_rows * row_bytes / tuning.block_row_bytes});
  const double selecting =
      2 * key_bytes * std::max(1 / tuning.block_key_bytes, batch / tuning.memory_bytes) +
      tuning.launch_time * (2 + batch * plan.k / 1e5);
  const double rescoring =
      group == 1 ? 0
                 : std::max(batch * std::min(plan.k * group, rows) / tuning.gathered_bytes,
                            32 / tuning.warp_row_bytes) *
                           row_bytes +
                       2 * tuning.launch_time;

  const double segments = std::max(std::ceil(search.positions / rows), 1.0);
  const double results = static_cast<double>(search.most_results());
  const double rounds = std::max(std::ceil(results / top_k_round), 1.0);
  return std::ceil(static_cast<double>(search.queries.rows) / batch) * segments *
         (scoring * (segments > 1 ? rounds : 1) + rounds * (selecting + rescoring));
}

/// Cuts the positions into the fewest equal segments that fit. Returns whether any do.
inline bool fit_segments(const Search& search, TopKPlan& plan) {
  plan.segment = search.positions;
  if (scratch_of(search, plan) <= search.scratch_limit) return true;
  constexpr std::int64_t step = 8192;
  plan.segment = 0;
  const std::int64_t room = search.scratch_limit - scratch_of(search, plan) - 1024;
  const std::int64_t step_bytes =
      (4 * step >> plan.group_bits) + (search.has_exclusions ? step / 8 : 0);
  const std::int64_t longest = std::max<std::int64_t>(room / (plan.batch * step_bytes), 1) * step;
  const std::int64_t all = std::max(search.positions, 1U);
  plan.segment = static_cast<std::uint32_t>(std::min<std::int64_t>(
      round_up(ceil_div(all, ceil_div(all, longest)), step), search.positions));
  return scratch_of(search, plan) <= search.scratch_limit;
}

/// The plan depends on no device, and the results' bits do not depend on the plan.
inline TopKPlan plan_top_k(const TopKTuning& tuning, const Search& search) {
  const std::int64_t results = search.most_results();
  const auto k = static_cast<int>(std::clamp<std::int64_t>(results, 1, top_k_round));
  // A later round needs the best row below its ceiling, which a group's best score does not tell.
  const int most_bits = results > top_k_round ? 0 : tuning.most_group_bits;
  // This stays only if a single query is too wide for the scratch.
  TopKPlan best{1, std::min(search.positions, 1U << 20), k, 0};
  double best_time = HUGE_VAL;
  const auto first_batch = static_cast<int>(std::min<std::int64_t>(search.queries.rows, 16384));
  for (int batch = first_batch; batch > 0; batch = (1 << bit_width(batch - 1)) / 2) {
    bool needs_segments = false;
    for (int bits = std::min(tuning.least_group_bits, most_bits); bits <= most_bits;
         bits = std::max(bits + 1, least_run_bits)) {
      TopKPlan plan{batch, 0, k, bits};
      if (bits > 0)
        plan.run_bits = batch > tuning.long_run_queries ? least_run_bits : std::min(bits, 5);
      const double time =
          fit_segments(search, plan) ? estimate_time(tuning, search, plan) : HUGE_VAL;
      needs_segments |= time == HUGE_VAL || plan.segment < search.positions;
      if (time >= best_time) continue;
      best = plan;
      best_time = time;
    }
    if (!needs_segments) break;
  }
  return best;
}

inline std::size_t top_k_scratch(const Search& search, const TopKTuning& tuning = {}) {
  if (search.queries.rows == 0) return 0;
  return static_cast<std::size_t>(scratch_of(search, plan_top_k(tuning, search)));
}

/// One batch of queries and one segment of the positions, as kernels take them.
struct TopKPass {
  Search search;
  TopKPlan plan;
  TopKScratch scratch;
  int first_query;
  int queries;
  std::uint32_t first_position;
  std::uint32_t positions;
  /// The results that earlier rounds have written, and those that this round selects.
  std::int64_t first_result;
  int k;
};

/// In the list of a query's chosen groups, after the last.
inline constexpr std::uint32_t no_group = UINT32_MAX;

}  // namespace cuembed::detail::cuda

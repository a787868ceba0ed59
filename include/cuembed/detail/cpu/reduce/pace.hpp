// How far the gather-reduce engine reads ahead. None of it changes a bit of the result.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuembed/detail/cpu/reduce/add_group.hpp"
#include "cuembed/detail/cpu/reduce/segments.hpp"

namespace cuembed::detail::cpu {

/// Whether a row may lie on more cache lines than its size needs.
template <class Source>
bool may_straddle_lines(const Source& /*source*/) {
  return true;
}

template <class T>
bool may_straddle_lines(const MatrixRows<T>& source) {
  const auto bytes = static_cast<std::uintptr_t>(source.row_bytes());
  const std::uintptr_t all = reinterpret_cast<std::uintptr_t>(source.matrix.data) | bytes |
                             static_cast<std::uintptr_t>(source.matrix.stride) * sizeof(T);
  const std::uintptr_t alignment = all & (0 - all);
  return alignment < std::min<std::uintptr_t>(bytes, tuning::cache_line);
}

template <class Reducer, class Source>
const tuning::Lookahead& lookahead_for(const RunWalk& /*walk*/, const Source& /*source*/) {
  return tuning::memory().rows;
}

template <class Reducer, class Source>
const tuning::Lookahead& lookahead_for(const BagWalk& walk, const Source& source) {
  const std::int64_t bags = walk.lookups.batch;
  const bool has_long_bags = walk.steps() - bags >= bags * tuning::lean_bag_entries;
  const bool has_few_instructions = Source::column_bits >= 32 || suits_avx512(source);
  const int widest =
      has_few_instructions && has_long_bags ? tuning::lean_float_width : tuning::lean_width;
  const bool is_lean =
      has_small_states<Reducer> && !is_quantized<Source> && source.width() <= widest;
  return is_lean ? tuning::memory().lean_bags : tuning::memory().bags;
}

struct Pace {
  template <class Source>
  Pace(const Source& source, const tuning::Lookahead& lookahead)
      : group_entries(static_cast<int>(
            std::clamp<std::int64_t>(lookahead.group_source_bytes / source.row_bytes(),
                                     tuning::min_group_entries, tuning::max_group_entries))),
        straddles(may_straddle_lines(source)) {
    if (fits(source.rows(), source.row_bytes(), tuning::memory().cached_bytes)) return;
    ahead = prefetch_distance(source.row_bytes(), lookahead);
    if (fits(source.rows(), source.row_bytes(), tuning::near_bytes)) {
      ahead = std::min(ahead, lookahead.near_prefetch_rows);
    } else {
      tlb_lead = lookahead.tlb_lead;
    }
  }

  int group_entries;
  bool straddles;
  /// How many entries ahead to prefetch whole rows, and to warm the TLB. Both are 0 for no
  /// prefetching.
  int ahead = 0;
  int tlb_lead = 0;
};

}  // namespace cuembed::detail::cpu

// The kernels that select, each with a block for a query: its best groups, and then its results.
#pragma once

#include <cstdint>

#include "cuembed/detail/cuda/runtime/context.cuh"
#include "cuembed/detail/cuda/top_k/block_select.cuh"
#include "cuembed/detail/cuda/top_k/plan.hpp"

namespace cuembed::detail::cuda {

/// A query's keys, as a list of ranks. A group is ranked as if its last row had its best score, so
/// one of its rows has at least that rank, and groups of equal keys keep the order of their rows.
struct GroupKeys {
  static constexpr int in_flight = 16;

  const ScoreKey* keys;
  std::uint32_t size;
  std::uint32_t first_end;
  int group_bits;

  __device__ explicit GroupKeys(const TopKPass& pass)
      : keys(in_global(computed_now(pass.scratch.keys + blockIdx.x * pass.plan.key_stride()))),
        size(pass.plan.groups(pass.positions)),
        first_end(pass.first_position + (1U << pass.plan.group_bits) - 1),
        group_bits(pass.plan.group_bits) {}

  __device__ ScoreKey load(std::uint32_t i) const { return keys[i]; }
  __device__ static ScoreKey least_reaching(Rank bound) {
    return max(key_in(bound), absent_key + 1);
  }
  __device__ Rank rank(ScoreKey key, std::uint32_t i) const {
    return rank_of(key, first_end + (i << group_bits));
  }
  __device__ std::uint32_t group_of(Rank rank) const {
    return (position_in(rank) - first_end) >> group_bits;
  }
};

/// The keys of single rows, without those that earlier rounds have taken.
struct LaterKeys : GroupKeys {
  Rank ceiling;

  __device__ explicit LaterKeys(const TopKPass& pass)
      : GroupKeys(pass), ceiling(pass.scratch.states[blockIdx.x].ceiling) {}

  __device__ ScoreKey load(std::uint32_t i) const {
    const ScoreKey key = keys[i];
    return (Rank{key} << 32 | ~(first_end + i)) < ceiling ? key : absent_key;
  }
};

struct FinalistRanks : RankArray<8> {
  __device__ explicit FinalistRanks(const TopKPass& pass)
      : RankArray{pass.scratch.finalists + blockIdx.x * pass.plan.finalist_stride(),
                  pass.scratch.states[blockIdx.x].finalists} {}
};

/// The query's best ranks in the earlier segments, falling.
__device__ inline RankArray<1> kept_ranks(const TopKPass& pass) {
  return {pass.scratch.kept + std::int64_t{blockIdx.x} * pass.plan.k,
          static_cast<std::uint32_t>(pass.first_position > 0 ? pass.k : 0)};
}

__device__ inline Rank least_of(RankArray<1> falling) {
  return falling.size > 0 ? falling.load(falling.size - 1) : no_rank;
}

__device__ inline BlockSelect block_select(int k) {
  extern __shared__ uint4 staged_words[];
  __shared__ BlockSelect::Counters counters;
  return {counters, reinterpret_cast<Rank*>(staged_words), k};
}

// The kernels here are templates so that a header may define them.
template <class Pass>
__global__ void __launch_bounds__(select_threads) choose_groups_kernel(const Pass pass) {
  BlockSelect best = block_select(pass.k);
  await_earlier_kernels();
  const GroupKeys groups(pass);
  const int most = pass.plan.most_chosen();
  best.select(groups, {}, least_of(kept_ranks(pass)), most);
  std::uint32_t* const chosen = pass.scratch.chosen + std::int64_t{blockIdx.x} * most;
  for (int i = threadIdx.x; i < most; i += blockDim.x) {
    chosen[i] = i < best.count() ? groups.group_of(best[i]) : no_group;
  }
  if (threadIdx.x != 0) return;
  pass.scratch.states[blockIdx.x].floor = best.bound();
  pass.scratch.states[blockIdx.x].finalists = 0;
}

/// Merges a segment's rows with those kept from earlier ones. After the last segment it writes the
/// round's results, and after the last round the filler too.
template <class List>
__global__ void __launch_bounds__(select_threads) choose_rows_kernel(const TopKPass pass) {
  BlockSelect best = block_select(pass.k);
  await_earlier_kernels();
  const Search& search = pass.search;
  QueryState& state = pass.scratch.states[blockIdx.x];
  const RankArray<1> kept = kept_ranks(pass);
  best.select(List(pass), kept, least_of(kept), BlockSelect::most_to_sort(pass.k));
  best.sort();

  if (pass.first_position + pass.positions < search.positions) {
    Rank* const next = pass.scratch.kept + std::int64_t{blockIdx.x} * pass.plan.k;
    for (int i = threadIdx.x; i < pass.k; i += blockDim.x) next[i] = best[i];
    return;
  }
  const std::int64_t query = pass.first_query + blockIdx.x;
  const bool is_last = pass.first_result + pass.k >= search.most_results();
  const std::int64_t places = is_last ? search.k - pass.first_result : pass.k;
  for (std::int64_t i = threadIdx.x; i < places; i += blockDim.x) {
    search.write(query, pass.first_result + i, i < pass.k ? best[i] : no_rank);
  }
  if (threadIdx.x != 0) return;
  state.ceiling = best[pass.k - 1];
  search.count(query, pass.first_result, smaller<std::int64_t>(min(best.count(), pass.k), places));
}

}  // namespace cuembed::detail::cuda

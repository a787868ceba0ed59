// The kernels that come before scoring: they lay out the queries, and mark the excluded rows.
#pragma once

#include <cstdint>

#include "cuembed/detail/cuda/runtime/context.cuh"
#include "cuembed/detail/cuda/runtime/warp.cuh"
#include "cuembed/detail/cuda/top_k/plan.hpp"

namespace cuembed::detail::cuda {

inline constexpr int prepare_threads = 256;
inline constexpr int marked_entries = 8;

/// A block pads one query, as `T`s, and starts its state.
template <class T>
__global__ void prepare_queries_kernel(const TopKPass pass) {
  await_earlier_kernels();
  const InMatrix given =
      pass.search.queries.block(pass.first_query + blockIdx.x, 0, 1, pass.search.queries.width);

  T* const prepared =
      reinterpret_cast<T*>(pass.scratch.queries + blockIdx.x * pass.scratch.query_pitch);
  vec<float, 1> squares{};
  constexpr int in_flight = 16;
  const auto width = static_cast<int>(given.width);
#pragma unroll 1
  for (int first = threadIdx.x; first < round_up(width, query_padding);
       first += in_flight * prepare_threads) {
    vec<std::int32_t, in_flight> columns;
    CUEMBED_UNROLL
    for (int u = 0; u < in_flight; ++u) {
      columns[u] = first + u * prepare_threads < width ? first + u * prepare_threads : -1;
    }
    const auto numbers = gather_weights<float>(InFloats{given.data, given.dtype}, columns);
    CUEMBED_UNROLL
    for (int u = 0; u < in_flight; ++u) {
      const int column = first + u * prepare_threads;
      squares[0] = fmaf(numbers[u], numbers[u], squares[0]);
      if (column < round_up(width, query_padding)) prepared[column] = cast<T>(numbers[u]);
    }
  }
  __shared__ vec<float, prepare_threads / warp_lanes> of_warps;
  squares = LaneGroups{5}.sum(squares, all_lanes);
  if (lane_id() == 0) of_warps[warp_id()] = squares[0];
  __syncthreads();
  if (threadIdx.x == 0)
    pass.scratch.states[blockIdx.x] = {UINT64_MAX, no_rank, inverse_norm(sum(of_warps)), 0};
}

struct ClearWords {
  std::uint32_t* words;

  __device__ void operator()(std::int32_t i) const { reinterpret_cast<uint4*>(words)[i] = {}; }
};

/// Sets the bits of the pass's excluded rows, and reports those that are outside the table. A
/// thread takes adjacent entries, which in a long, sorted bag fall in one word and need one atomic.
template <class Pass>
__global__ void mark_excluded_kernel(const Pass pass, const Reporter report) {
  await_earlier_kernels();
  const Lookups& bags = pass.search.exclude;
  const auto begin_of = [&](int query) { return bags.begin_of(pass.first_query + query); };
  const GridStride grid = grid_stride();
  const std::int32_t end = begin_of(pass.queries);
  for (std::int64_t first = begin_of(0) + grid.first * marked_entries; first < end;
       first += grid.step * marked_entries) {
    vec<std::int32_t, marked_entries> at;
    CUEMBED_UNROLL
    for (int i = 0; i < marked_entries; ++i)
      at[i] = first + i < end ? static_cast<std::int32_t>(first + i) : -1;
    const auto entries = gather(bags.indices, at);
    int query = 0;
    std::int32_t bag_end = 0;
    std::uint32_t word = 0;
    std::uint32_t bits = 0;
    CUEMBED_UNROLL
    for (int i = 0; i < marked_entries; ++i) {
      if (at[i] < 0) break;
      const std::int64_t excluded = pass.search.position_of(entries[i]);
      if (excluded == bad_row) report(bags.index_fault(entries[i], at[i]));
      const std::uint32_t position = static_cast<std::uint32_t>(excluded) - pass.first_position;
      if (excluded < 0 || position >= pass.positions) continue;
      if (at[i] >= bag_end) {
        query = last_where(pass.queries, [&](int other) { return begin_of(other) <= at[i]; });
        bag_end = begin_of(query + 1);
      }
      const std::uint32_t own_word = position / 32 * pass.queries + query;
      if (own_word != word && bits != 0) atomicOr(pass.scratch.excluded + word, bits);
      bits = (own_word == word ? bits : 0) | 1U << position % 32;
      word = own_word;
    }
    if (bits != 0) atomicOr(pass.scratch.excluded + word, bits);
  }
}

template <class AnySearch>
__global__ void check_candidates_kernel(const AnySearch search, const Reporter report) {
  await_earlier_kernels();
  const std::int64_t position = grid_stride().first;
  if (position < search.positions) report(search.candidate_fault(position));
}

}  // namespace cuembed::detail::cuda

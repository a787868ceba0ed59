// The steps that turn sorted pairs into a transpose. Each block works on its own range of them.
#pragma once

#include "cuembed/detail/cuda/sort/block_summaries.cuh"
#include "cuembed/detail/cuda/sort/pairs.cuh"
#include "cuembed/detail/engine/transposed.hpp"

namespace cuembed::detail::cuda {

/// The sort's values are bag ids, unless the transpose also needs weights or positions. Then they
/// are positions, by which each entry's `details` are fetched afterwards.
struct SortedRuns {
  TransposedView transposed;
  InFloats given_weights;
  EntryDetails* details;
  /// The key of the entries that take no part, which is above all others.
  std::uint32_t absent;

  SortedRuns(CudaContext& context, const Lookups& lookups, const TransposedView& result,
             std::int64_t rows)
      : transposed(result),
        given_weights(lookups.weights),
        details(result.weights || result.positions != nullptr
                    ? context.take<EntryDetails>(lookups.nnz)
                    : nullptr),
        absent(static_cast<std::uint32_t>(rows)) {}

  /// Before the sort, keeps what `fetch_details` will need.
  __device__ __forceinline__ void store_details(LaneSpan span, const LaneKeys& bags) const {
    const auto weights = gather_weights<float>(given_weights, span.positions());
    SpanOf<EntryDetails> own;
    CUEMBED_UNROLL
    for (int j = 0; j < span_length; ++j) own[j] = {bags[j], weights[j]};
    span.store(details, own);
  }

  /// Sets a bit for the last entry of each run, and counts the block's runs and the valid entries.
  __device__ __forceinline__ void mark_run_ends(const BlockRange& range,
                                                const SortedKeys& sorted) const {
    const auto count = static_cast<int>(range.count);
    if (grid_stride().first == 0 && count == 0) transposed.summary->entries = 0;
    std::uint32_t run_count = 0;
    range.for_each_span([&](LaneSpan span) {
      const LaneSpan following{span.first + 1,
                               min(span.left, count - 1 - static_cast<int>(span.first))};
      const LaneKeys rows = sorted.load(range.begin, span, absent);
      const LaneKeys next = sorted.load(range.begin, following, absent);
      if (span.first == 0 && rows[0] == absent) transposed.summary->entries = 0;
      unsigned own_word = 0;
      CUEMBED_UNROLL
      for (int j = 0; j < span_length; ++j) {
        const bool is_end = rows[j] != next[j];
        const unsigned ends = __ballot_sync(all_lanes, is_end);
        if (lane_id() == j) own_word = ends;
        if (is_end && next[j] == absent)
          transposed.summary->entries = following.first + j * warp_lanes;
      }
      const std::uint32_t word = span.first / 32 + lane_id();
      if (lane_id() < span_length && word * 32 < range.end) transposed.words[word].ends = own_word;
      run_count += __popc(own_word);
    });
    run_count = sum_of_lanes(run_count);
    if (lane_id() == 0) atomicAdd(&own_summary().runs, run_count);
  }

  /// Replaces each sorted position with its bag, and keeps its weight or the position itself.
  __device__ __forceinline__ void fetch_details(const BlockRange& range) const {
    range.for_each_span([&](LaneSpan span) { fetch_details(span); });
  }

  __device__ __forceinline__ void fetch_details(LaneSpan span) const {
    const auto positions = cast<std::int32_t>(span.load(transposed.bags, ~0U));
    const auto found = gather_typed<EntryDetails, EntryDetails>(details, positions);
    LaneKeys bags;
    SpanOf<float> weights;
    CUEMBED_UNROLL
    for (int j = 0; j < span_length; ++j) {
      bags[j] = found[j].bag;
      weights[j] = found[j].weight;
    }
    span.store(transposed.bags, bags);
    if (transposed.positions != nullptr) {
      span.store(transposed.positions, positions);
    } else if (transposed.weights.dtype == DType::float64) {
      span.store(static_cast<double*>(transposed.weights.data),
                 gather_typed<double, double>(given_weights.data, positions));
    } else {
      span.store(static_cast<float*>(transposed.weights.data), weights);
    }
  }

  /// Gives each word of run-end bits the count of runs before it, and completes the summary.
  /// `collect` gives thread i the summary of block i, or zeros.
  template <class Collect>
  __device__ __forceinline__ void number_runs(const BlockRange& range,
                                              const Collect& collect) const {
    const std::uint32_t end = range.begin < range.end ? ceil_div(range.end, 32U) : 0;
    const auto runs_in = [&](std::uint32_t word) {
      return word < end ? __popc(transposed.words[word].ends) : 0;
    };
    std::uint32_t word = range.begin / 32 + threadIdx.x;
    std::uint32_t own = runs_in(word);
    const BlockSummary summary_of_block = collect();
    std::uint32_t before = scan_block(threadIdx.x < blockIdx.x ? summary_of_block.runs : 0).total;
    for (; word - threadIdx.x < end; word += blockDim.x, own = runs_in(word)) {
      const Scanned scanned = scan_block(own);
      if (word < end) transposed.words[word].runs_before = before + scanned.before;
      before += scanned.total;
    }
    if (blockIdx.x != gridDim.x - 1) return;
    const int faulty = __syncthreads_or(static_cast<int>(summary_of_block.faulty));
    if (threadIdx.x != 0) return;
    transposed.summary->distinct_rows = static_cast<std::int32_t>(before);
    transposed.summary->faulty = faulty != 0 ? 1 : 0;
  }
};

}  // namespace cuembed::detail::cuda

// The two jobs that are built on the sort: the transpose, which orders entries by table row, and
// the grouping of COO entries by bag.
#pragma once

#include "cuembed/detail/cuda/sort/block_summaries.cuh"
#include "cuembed/detail/cuda/sort/find_bags.cuh"
#include "cuembed/detail/cuda/sort/sort.cuh"
#include "cuembed/detail/engine/transposed.hpp"

namespace cuembed::detail::cuda {

/// The transpose. Absent and bad entries get the key `num_rows`, which sorts them last. The sort's
/// values are bag ids, unless the result also needs weights or positions. Then they are positions,
/// by which each entry's `details` are fetched afterwards.
struct SortByRow : SortJob {
  Lookups lookups;
  TransposedView transposed;
  Reporter report;
  BagFinder find_bags;
  SortScratch scratch;
  EntryDetails* details;
  int key_bits;

  int phase_count() const { return sort_phases(key_bits) + 1; }

  __device__ void prefetch() const {
    const BlockRange range(lookups.nnz);
    range.prefetch(lookups.indices);
    if (lookups.layout == Layout::csr) BlockRange(lookups.batch).prefetch(lookups.offsets_or_ids);
  }

  template <class Phases>
  __device__ __forceinline__ void operator()(Phases& phases) const {
    const BlockRange range(lookups.nnz);
    SummaryExchange<Phases> summaries(phases, scratch.summaries);
    if (threadIdx.x == 0) met_bad_index() = false;
    __syncthreads();
    if (phases.runs_next() && (lookups.layout != Layout::fixed || details != nullptr)) prepare();
    const auto source = pair_source([&](LaneSpan span) { return keys(span); },
                                    [&](LaneSpan span) { return values(span); });
    const SortedKeys sorted =
        sort_pairs(phases, range, key_bits, scratch, {transposed.rows, transposed.bags}, source);
    if (sorted.are_ready) mark_run_ends(range, sorted);
    __syncthreads();
    if (met_bad_index()) report_bad_indices();
    if (summaries.publish()) {
      if (details != nullptr) fetch_details();
      number_runs(range, summaries);
    }
  }

 private:
  /// Each position's bag, for the CSR and COO layouts. It borrows an array that the second pass
  /// overwrites.
  __device__ std::uint32_t* found_bags() const {
    return pairs_before(0, Passes(key_bits), scratch, {transposed.rows, transposed.bags}).values;
  }

  /// Whether this block met an index outside the table. The passes only set this flag;
  /// `report_bad_indices` finds the entry afterwards.
  __device__ static bool& met_bad_index() {
    __shared__ bool met_one;
    return met_one;
  }

  /// Checks the offsets or bag ids, and writes `found_bags()` and `details`.
  __device__ __forceinline__ void prepare() const {
    const BlockRange range(lookups.nnz);
    if (check_bags(lookups, report)) own_summary().faulty = 1;
    range.for_each_span([&](LaneSpan span) {
      const auto bags = cast<std::uint32_t>(find_bags(lookups, span));
      if (lookups.layout != Layout::fixed) span.store(found_bags(), bags);
      if (details == nullptr) return;
      const auto weights = gather_weights<float>(lookups.weights, span.positions());
      SpanOf<EntryDetails> own;
      CUEMBED_UNROLL
      for (int j = 0; j < span_length; ++j) own[j] = {bags[j], weights[j]};
      span.store(details, own);
    });
  }

  template <class Index>
  __device__ __forceinline__ LaneKeys rows_of(LaneSpan span) const {
    using Unsigned = std::make_unsigned_t<Index>;
    constexpr auto most = static_cast<std::uint64_t>(~Unsigned{0} >> 1) + 1;
    const auto limit = static_cast<Unsigned>(smaller<std::uint64_t>(lookups.num_rows, most));
    const auto padding = static_cast<Index>(lookups.padding);
    const bool has_padding = lookups.has_padding && padding == lookups.padding;
    const auto indices = span.load(static_cast<const Index*>(lookups.indices.data));
    LaneKeys rows;
    bool is_bad = false;
    CUEMBED_UNROLL
    for (int j = 0; j < span_length; ++j) {
      const bool is_padding = has_padding && indices[j] == padding;
      const bool is_outside = static_cast<Unsigned>(indices[j]) >= limit;
      rows[j] =
          static_cast<std::uint32_t>(is_padding || is_outside ? lookups.num_rows : indices[j]);
      is_bad |= is_outside && !is_padding;
    }
    if (is_bad) met_bad_index() = true;
    return rows;
  }

  __device__ __forceinline__ LaneKeys keys(LaneSpan span) const {
    LaneKeys rows =
        lookups.indices.is_64_bit ? rows_of<std::int64_t>(span) : rows_of<std::int32_t>(span);
    if (lookups.layout != Layout::fixed) {
      const LaneKeys bags = span.load(found_bags());
      CUEMBED_UNROLL
      for (int j = 0; j < span_length; ++j) {
        if (bags[j] == ~0U) rows[j] = static_cast<std::uint32_t>(lookups.num_rows);
      }
    }
    return span.with_ones_past_end(rows);
  }

  __device__ __forceinline__ void report_bad_indices() const {
    const BlockRange range(lookups.nnz);
#pragma unroll 1
    for (auto position = range.begin + threadIdx.x; position < range.end; position += blockDim.x) {
      const std::int64_t index = lookups.indices[position];
      if (!lookups.is_bad(index) || !lookups.covers(static_cast<std::int32_t>(position))) continue;
      report(lookups.index_fault(index, position));
      own_summary().faulty = 1;
      return;
    }
  }

  __device__ __forceinline__ LaneKeys values(LaneSpan span) const {
    if (details != nullptr) return cast<std::uint32_t>(span.positions());
    return lookups.layout == Layout::fixed ? find_bags.of_fixed(span) : span.load(found_bags());
  }

  /// Sets a bit for the last entry of each run, and counts the block's runs and the valid entries.
  __device__ __forceinline__ void mark_run_ends(const BlockRange& range,
                                                const SortedKeys& sorted) const {
    const auto absent = static_cast<std::uint32_t>(lookups.num_rows);
    if (grid_stride().first == 0 && lookups.nnz == 0) transposed.summary->entries = 0;
    std::uint32_t run_count = 0;
    range.for_each_span([&](LaneSpan span) {
      const LaneSpan following{span.first + 1,
                               min(span.left, lookups.nnz - 1 - static_cast<int>(span.first))};
      const LaneKeys rows = sorted.load(range, span, absent);
      const LaneKeys next = sorted.load(range, following, absent);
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
  __device__ __forceinline__ void fetch_details() const {
    BlockRange(lookups.nnz).for_each_span([&](LaneSpan span) { fetch_details(span); });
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
                 gather_typed<double, double>(lookups.weights.data, positions));
    } else {
      span.store(static_cast<float*>(transposed.weights.data), weights);
    }
  }

  /// Gives each word of run-end bits the count of runs before it, and completes the summary.
  template <class Exchange>
  __device__ __forceinline__ void number_runs(const BlockRange& range, Exchange& summaries) const {
    const std::uint32_t end = range.begin < range.end ? ceil_div(range.end, 32U) : 0;
    const auto runs_in = [&](std::uint32_t word) {
      return word < end ? __popc(transposed.words[word].ends) : 0;
    };
    std::uint32_t word = range.begin / 32 + threadIdx.x;
    std::uint32_t own = runs_in(word);
    const BlockSummary summary_of_block = summaries.collect();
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

// A template, like the next, so that only its callers compile the kernel.
template <class Job = SortByRow>
void sort_by_row(CudaContext& context, const Lookups& lookups, const TransposedView& transposed) {
  const bool has_details = transposed.weights || transposed.positions != nullptr;
  const Job job{{},
                lookups,
                transposed,
                context.report,
                BagFinder(lookups),
                take_sort_scratch(context, lookups.nnz),
                has_details ? context.take<EntryDetails>(lookups.nnz) : nullptr,
                bit_width(lookups.num_rows)};
  launch_phases(context, job, lookups.nnz);
}

/// Sorts COO positions by bag id, and finds the CSR offsets into that order. Bad bag ids get the
/// key `batch`, which leaves them after the last offset.
struct SortByBag : SortJob {
  Lookups lookups;
  Reporter report;
  GroupedBags grouped;
  int key_bits;

  int phase_count() const { return sort_phases(key_bits) + 1; }

  __device__ void prefetch() const { BlockRange(lookups.nnz).prefetch(lookups.offsets_or_ids); }

  template <class Phases>
  __device__ __forceinline__ void operator()(Phases& phases) const {
    if (phases.runs_next()) check_bags(lookups, report);
    sort_pairs(phases, BlockRange(lookups.nnz), key_bits, grouped.sort,
               {grouped.bags, grouped.order},
               pair_source([&](LaneSpan span) { return keys(span); },
                           [](LaneSpan span) { return cast<std::uint32_t>(span.positions()); }));
    if (phases.next()) find_offsets();
  }

 private:
  __device__ __forceinline__ LaneKeys keys(LaneSpan span) const {
    const SpanOf<std::int64_t> ids = span.load(lookups.offsets_or_ids);
    LaneKeys bags;
    CUEMBED_UNROLL
    for (int j = 0; j < span_length; ++j) {
      bags[j] = static_cast<std::uint32_t>(lookups.in_batch(ids[j]) ? ids[j] : lookups.batch);
    }
    return span.with_ones_past_end(bags);
  }

  __device__ void find_offsets() const {
    const GridStride grid = grid_stride();
    for (std::int64_t bag = grid.first; bag <= lookups.batch; bag += grid.step) {
      grouped.offsets[bag] = last_where(
          lookups.nnz + 1U, [&](std::uint32_t entries) { return grouped.bags[entries - 1] < bag; });
    }
  }
};

template <class Job = SortByBag>
Lookups group_by_bag(CudaContext& context, const Lookups& lookups) {
  const Job job{
      {}, lookups, context.report, take_grouped_bags(context, lookups), bit_width(lookups.batch)};
  launch_phases(context, job, std::max(lookups.nnz, lookups.batch));
  Lookups ordered = lookups;
  ordered.layout = Layout::csr;
  ordered.offsets_or_ids = job.grouped.offsets;
  ordered.order = reinterpret_cast<const std::int32_t*>(job.grouped.order);
  ordered.partial = true;
  return ordered;
}

}  // namespace cuembed::detail::cuda

// The two jobs that are built on the sort: the transpose, which orders entries by table row, and
// the grouping of COO entries by bag.
#pragma once

#include "cuembed/detail/cuda/sort/find_bags.cuh"
#include "cuembed/detail/cuda/sort/runs.cuh"
#include "cuembed/detail/cuda/sort/sort.cuh"

namespace cuembed::detail::cuda {

/// The transpose. Absent and bad entries get the key `num_rows`, which sorts them last.
struct SortByRow : SortJob {
  Lookups lookups;
  SortedRuns runs;
  Reporter report;
  BagFinder find_bags;
  SortScratch scratch;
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
    if (phases.runs_next() && (lookups.layout != Layout::fixed || runs.details != nullptr))
      prepare();
    const auto source = pair_source([&](LaneSpan span) { return keys(span); },
                                    [&](LaneSpan span) { return values(span); });
    const SortedKeys sorted = sort_pairs(phases, range, key_bits, scratch, result(), source);
    if (sorted.are_ready) runs.mark_run_ends(range, sorted);
    __syncthreads();
    if (met_bad_index()) report_bad_indices();
    if (summaries.publish()) {
      if (runs.details != nullptr) runs.fetch_details(range);
      runs.number_runs(range, [&] { return summaries.collect(); });
    }
  }

 private:
  __device__ Pairs result() const { return {runs.transposed.rows, runs.transposed.bags}; }

  /// Each position's bag, for the CSR and COO layouts. It borrows an array that the second pass
  /// overwrites.
  __device__ std::uint32_t* found_bags() const {
    return pairs_before(0, Passes(key_bits), scratch, result()).values;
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
      if (runs.details != nullptr) runs.store_details(span, bags);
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
    if (runs.details != nullptr) return cast<std::uint32_t>(span.positions());
    return lookups.layout == Layout::fixed ? find_bags.of_fixed(span) : span.load(found_bags());
  }
};

// A template, like the next, so that only its callers compile the kernel.
template <class Job = SortByRow>
void sort_by_row(CudaContext& context, const Lookups& lookups, const TransposedView& transposed) {
  const Job job{{},
                lookups,
                SortedRuns(context, lookups, transposed, lookups.num_rows),
                context.report,
                BagFinder(lookups.hotness),
                take_sort_scratch(context, lookups.nnz),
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

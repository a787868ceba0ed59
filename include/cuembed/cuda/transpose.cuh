// The sort's two uses: entries by table row, and COO entries by bag.
#pragma once

#include "cuembed/core/transposed.hpp"
#include "cuembed/cuda/find_bags.cuh"
#include "cuembed/cuda/sort.cuh"

namespace cuembed::detail::cuda {

/// Absent and bad entries get the key `num_rows`, which sorts them last. Bag ids travel through the
/// sort, unless more is wanted of each entry: then positions do, and lead to its `details`.
struct SortByRow : SortJob {
  Lookups lookups;
  Runs runs;
  Reporter report;
  BagFinder find_bags;
  SortScratch scratch;
  EntryDetails* details;
  int key_bits;

  int phase_count() const { return 2 * sort_passes(key_bits) + 2; }

  __device__ __forceinline__ void operator()(Phases& phases) const {
    const Stretch stretch(lookups.nnz);
    if (phases.shares_next()) {
      const int faulty = __syncthreads_or(check_cuts(lookups, report));
      if (threadIdx.x == 0) scratch.tallies[blockIdx.x].faulty = faulty;
    }
    sort_pairs(phases, stretch, key_bits, scratch, {runs.rows, runs.bags},
               [&](LaneSpan span) { return make_pairs(span); });
    if (phases.next()) mark_run_ends(stretch);
    if (phases.next_early()) {
      if (details != nullptr) stretch.for_each_span([&](LaneSpan span) { fetch_details(span); });
      phases.await_other_blocks();
      number_runs(stretch);
    }
  }

 private:
  __device__ __forceinline__ LanePairs make_pairs(LaneSpan span) const {
    const SpanOf<std::int32_t> bags = find_bags(lookups, span);
    const SpanOf<std::int64_t> indices = span.load(lookups.indices);
    LanePairs pairs{{}, cast<std::uint32_t>(bags)};
    int bad = -1;
    CUEMBED_UNROLL
    for (int j = span_length - 1; j >= 0; --j) {
      const bool wanted = bags[j] >= 0 && !lookups.is_padding(indices[j]);
      const bool valid = lookups.in_table(indices[j]);
      pairs.keys[j] = static_cast<std::uint32_t>(wanted && valid ? indices[j] : lookups.num_rows);
      if (wanted && !valid) bad = j;
    }
    if (bad >= 0) {
      const std::uint32_t position = span.first + bad * warp_lanes;
      report(lookups.index_fault(lookups.indices[position], position));
      scratch.tallies[blockIdx.x].faulty = 1;
    }
    if (details == nullptr) return pairs;

    const auto weights = gather_weights<float>(lookups.weights, span.positions());
    SpanOf<EntryDetails> own;
    CUEMBED_UNROLL
    for (int j = 0; j < span_length; ++j) own[j] = {pairs.values[j], weights[j]};
    span.store(details, own);
    return {pairs.keys, cast<std::uint32_t>(span.positions())};
  }

  __device__ __forceinline__ void mark_run_ends(const Stretch& stretch) const {
    const auto absent = static_cast<std::uint32_t>(lookups.num_rows);
    if (grid_stride().first == 0 && (lookups.nnz == 0 || runs.rows[0] == absent)) {
      runs.summary->entries = 0;
    }
    std::uint32_t run_count = 0;
    stretch.for_each_span([&](LaneSpan span) {
      const LaneSpan following{span.first + 1,
                               min(span.left, lookups.nnz - 1 - static_cast<int>(span.first))};
      const LaneKeys rows = span.load(runs.rows, absent);
      const LaneKeys next = following.load(runs.rows, absent);
      unsigned own_word = 0;
      CUEMBED_UNROLL
      for (int j = 0; j < span_length; ++j) {
        const bool is_end = rows[j] != next[j];
        const unsigned ends = __ballot_sync(all_lanes, is_end);
        if (lane_id() == j) own_word = ends;
        if (is_end && next[j] == absent) runs.summary->entries = following.first + j * warp_lanes;
      }
      const std::uint32_t word = span.first / 32 + lane_id();
      if (lane_id() < span_length && word * 32 < stretch.end) runs.words[word].ends = own_word;
      run_count += __popc(own_word);
    });
    run_count = scan_block(run_count).total;
    if (threadIdx.x == 0) scratch.tallies[blockIdx.x].runs = run_count;
  }

  /// Replaces each sorted position with its bag, and keeps its weight or the position itself.
  __device__ __forceinline__ void fetch_details(LaneSpan span) const {
    const auto positions = cast<std::int32_t>(span.load(runs.bags, ~0U));
    const auto found = gather_typed<EntryDetails, EntryDetails>(details, positions);
    LaneKeys bags;
    SpanOf<float> weights;
    CUEMBED_UNROLL
    for (int j = 0; j < span_length; ++j) {
      bags[j] = found[j].bag;
      weights[j] = found[j].weight;
    }
    span.store(runs.bags, bags);
    if (runs.positions != nullptr) {
      span.store(runs.positions, positions);
    } else if (runs.weights.dtype == DType::float64) {
      span.store(static_cast<double*>(runs.weights.data),
                 gather_typed<double, double>(lookups.weights.data, positions));
    } else {
      span.store(static_cast<float*>(runs.weights.data), weights);
    }
  }

  __device__ __forceinline__ void number_runs(const Stretch& stretch) const {
    const BlockTally tally = threadIdx.x < gridDim.x ? scratch.tallies[threadIdx.x] : BlockTally{};
    const std::uint32_t end = stretch.begin < stretch.end ? ceil_div(stretch.end, 32U) : 0;
    const auto runs_in = [&](std::uint32_t word) {
      return word < end ? __popc(runs.words[word].ends) : 0;
    };
    std::uint32_t word = stretch.begin / 32 + threadIdx.x;
    std::uint32_t own = runs_in(word);
    std::uint32_t before = scan_block(threadIdx.x < blockIdx.x ? tally.runs : 0).total;
    for (; word - threadIdx.x < end; word += blockDim.x, own = runs_in(word)) {
      const Scanned scanned = scan_block(own);
      if (word < end) runs.words[word].runs_before = before + scanned.before;
      before += scanned.total;
    }
    if (blockIdx.x != gridDim.x - 1) return;
    const int faulty = __syncthreads_or(static_cast<int>(tally.faulty));
    if (threadIdx.x != 0) return;
    runs.summary->distinct_rows = static_cast<std::int32_t>(before);
    runs.summary->faulty = faulty != 0 ? 1 : 0;
  }
};

// A template, like the next, so that only its callers compile the kernel.
template <class Job = SortByRow>
void sort_by_row(CudaContext& context, const Lookups& lookups, const Runs& runs) {
  const bool has_details = runs.weights || runs.positions != nullptr;
  const Job job{{},
                lookups,
                runs,
                context.report,
                BagFinder(lookups),
                take_sort_scratch(context, lookups.nnz),
                has_details ? context.take<EntryDetails>(lookups.nnz) : nullptr,
                bit_width(lookups.num_rows)};
  PhaseTuning tuning = context.tuning.sort;
  if (context.overlap.is_allowed && lookups.nnz <= context.tuning.shared_sort_keys) {
    tuning.threads /= 2;
  }
  launch_phases(context, job, lookups.nnz, tuning);
}

/// Bad bag ids get the key `batch`, which leaves them after the last offset.
struct SortByBag : SortJob {
  Lookups lookups;
  Reporter report;
  GroupedBags grouped;
  int key_bits;

  int phase_count() const { return 2 * sort_passes(key_bits) + 1; }

  __device__ __forceinline__ void operator()(Phases& phases) const {
    if (phases.shares_next()) check_cuts(lookups, report);
    sort_pairs(phases, Stretch(lookups.nnz), key_bits, grouped.sort, {grouped.bags, grouped.order},
               [&](LaneSpan span) { return make_pairs(span); });
    if (phases.next()) find_offsets();
  }

 private:
  __device__ __forceinline__ LanePairs make_pairs(LaneSpan span) const {
    const SpanOf<std::int64_t> bags = span.load(lookups.cuts);
    LaneKeys keys;
    CUEMBED_UNROLL
    for (int j = 0; j < span_length; ++j) {
      keys[j] = static_cast<std::uint32_t>(lookups.in_batch(bags[j]) ? bags[j] : lookups.batch);
    }
    return {keys, cast<std::uint32_t>(span.positions())};
  }

  __device__ void find_offsets() const {
    const GridStride grid = grid_stride();
    for (std::int64_t bag = grid.first; bag <= lookups.batch; bag += grid.step) {
      std::int32_t low = 0;
      for (std::int32_t high = lookups.nnz; low < high;) {
        const std::int32_t middle = low + (high - low) / 2;
        if (grouped.bags[middle] < bag) {
          low = middle + 1;
        } else {
          high = middle;
        }
      }
      grouped.offsets[bag] = low;
    }
  }
};

template <class Job = SortByBag>
Lookups group_by_bag(CudaContext& context, const Lookups& lookups) {
  const Job job{
      {}, lookups, context.report, take_grouped_bags(context, lookups), bit_width(lookups.batch)};
  launch_phases(context, job, std::max(lookups.nnz, lookups.batch), context.tuning.sort);
  Lookups ordered = lookups;
  ordered.layout = Layout::csr;
  ordered.cuts = job.grouped.offsets;
  ordered.order = reinterpret_cast<const std::int32_t*>(job.grouped.order);
  ordered.partial = true;
  return ordered;
}

}  // namespace cuembed::detail::cuda

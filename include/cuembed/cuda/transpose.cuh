// The sort's two uses: entries by table row, and COO entries by bag.
#pragma once

#include "cuembed/core/transposed.hpp"
#include "cuembed/cuda/item_streams.cuh"
#include "cuembed/cuda/sort.cuh"

namespace cuembed::detail::cuda {

/// Absent and bad entries get the key `num_rows`, which sorts them last.
struct SortByRow {
  Lookups lookups;
  Runs runs;
  Reporter report;
  Divisor hotness;
  SortScratch scratch;
  std::uint32_t* csr_bags;
  int key_bits;

  int phase_count() const { return 2 * sort_passes(key_bits) + 2; }

  __device__ __forceinline__ void operator()(Phases& phases) const {
    const Stretch stretch(lookups.nnz);
    if (phases.shares_next()) prepare(stretch);
    sort_pairs(phases, *this, lookups.nnz, key_bits, scratch, {runs.rows, runs.bags});
    if (phases.next()) {
      mark_run_ends(stretch);
      if (sorts_positions()) look_up_positions(stretch);
    }
    if (phases.next()) number_runs(stretch);
  }

  __device__ __forceinline__ LaneKeys keys(const KeyPositions& at, bool is_first) const {
    const KeyPositions covered = covered_only(at);
    const auto indices = gather(lookups.indices, covered);
    LaneKeys keys;
    int bad = -1;
    CUEMBED_UNROLL
    for (int j = sort_lane_keys - 1; j >= 0; --j) {
      const bool present = covered[j] >= 0 && lookups.is_present(indices[j]);
      keys[j] = static_cast<std::uint32_t>(present ? indices[j] : lookups.num_rows);
      if (covered[j] >= 0 && lookups.is_bad(indices[j])) bad = covered[j];
    }
    if (is_first && bad >= 0) {
      report(lookups.index_fault(lookups.indices[bad], bad));
      scratch.tallies[blockIdx.x].faulty = 1;
    }
    return keys;
  }

  __device__ __forceinline__ LaneKeys values(const KeyPositions& at) const {
    return sorts_positions() ? cast<std::uint32_t>(at) : bags_of(at);
  }

 private:
  /// Bag ids travel through the sort, unless more than the bag is wanted of each entry.
  __device__ bool sorts_positions() const { return runs.weights || runs.positions != nullptr; }

  __device__ __forceinline__ KeyPositions covered_only(KeyPositions at) const {
    if (lookups.layout == Layout::fixed) return at;
    const bool is_csr = lookups.layout == Layout::csr;
    const auto bags =
        is_csr ? gather_typed<std::int64_t, std::int32_t>(csr_bags, at) : gather(lookups.cuts, at);
    CUEMBED_UNROLL
    for (int j = 0; j < sort_lane_keys; ++j) at[j] = lookups.in_batch(bags[j]) ? at[j] : -1;
    return at;
  }

  __device__ __forceinline__ LaneKeys bags_of(const KeyPositions& at) const {
    if (lookups.layout == Layout::csr)
      return gather_typed<std::uint32_t, std::uint32_t>(csr_bags, at);
    if (lookups.layout == Layout::coo) return cast<std::uint32_t>(gather(lookups.cuts, at));
    LaneKeys bags;
    CUEMBED_UNROLL
    for (int j = 0; j < sort_lane_keys; ++j) bags[j] = hotness.divide(at[j]);
    return bags;
  }

  /// Checks the cuts, and finds the bag of each CSR position in this block's stretch.
  __device__ __forceinline__ void prepare(const Stretch& stretch) const {
    const int faulty = __syncthreads_or(check_cuts(lookups, report));
    if (threadIdx.x == 0) scratch.tallies[blockIdx.x].faulty = faulty;
    if (lookups.layout != Layout::csr) return;
    stretch.for_each_tile([&](const KeyPositions& positions, int rounds, int /*size*/) {
      const std::int32_t first = __shfl_sync(all_lanes, positions[0], 0);
      if (first < 0) return;
      // Each round starts from the bag that the one before reached.
      std::int32_t ended =
          first_where(lookups.batch, [&](auto bag) { return lookups.cuts[bag + 1] > first; });
      CUEMBED_UNROLL
      for (int j = 0; j < sort_lane_keys; ++j) {
        if (j >= rounds) break;
        const std::int32_t bag = bag_from(ended, positions[j]);
        const bool covered = bag < lookups.batch && positions[j] >= lookups.offset(0);
        if (positions[j] >= 0) csr_bags[positions[j]] = covered ? bag : no_segment;
        ended = __shfl_sync(all_lanes, bag, warp_lanes - 1);
      }
    });
  }

  /// The first bag from `bag` on that ends after `position`, or the batch: a galloping search.
  __device__ std::int32_t bag_from(std::uint32_t bag, std::int32_t position) const {
    const auto has_ended = [&](std::uint32_t step) {
      return bag + step <= static_cast<std::uint32_t>(lookups.batch) &&
             lookups.cuts[bag + step] <= position;
    };
    std::uint32_t step = 1;
    for (; has_ended(step); step *= 2) bag += step;
    while ((step /= 2) > 0) bag += has_ended(step) ? step : 0;
    return static_cast<std::int32_t>(bag);
  }

  __device__ __forceinline__ void mark_run_ends(const Stretch& stretch) const {
    const auto absent = static_cast<std::uint32_t>(lookups.num_rows);
    std::uint32_t run_count = 0;
    std::uint32_t entry_count = 0;
    stretch.for_each_tile([&](const KeyPositions& entries, int /*rounds*/, int /*size*/) {
      LaneKeys rows;
      LaneKeys next;
      CUEMBED_UNROLL
      for (int j = 0; j < sort_lane_keys; ++j) {
        rows[j] = entries[j] >= 0 ? runs.rows[entries[j]] : absent;
        next[j] =
            entries[j] >= 0 && entries[j] + 1 < lookups.nnz ? runs.rows[entries[j] + 1] : absent;
      }
      CUEMBED_UNROLL
      for (int j = 0; j < sort_lane_keys; ++j) {
        const unsigned ends = __ballot_sync(all_lanes, rows[j] != next[j]);
        if (lane_id() == 0 && entries[j] >= 0) runs.words[entries[j] / 32].ends = ends;
        run_count += rows[j] != next[j] ? 1 : 0;
        entry_count += rows[j] != absent ? 1 : 0;
      }
    });
    run_count = scan_block(run_count).total;
    entry_count = scan_block(entry_count).total;
    if (threadIdx.x == 0) {
      scratch.tallies[blockIdx.x].runs = run_count;
      scratch.tallies[blockIdx.x].entries = entry_count;
    }
  }

  /// Replaces each sorted position with its bag, and keeps its weight or the position itself.
  __device__ __forceinline__ void look_up_positions(const Stretch& stretch) const {
    stretch.for_each_tile([&](const KeyPositions& entries, int /*rounds*/, int /*size*/) {
      const auto positions = gather_typed<std::int32_t, std::uint32_t>(runs.bags, entries);
      const auto scatter = [&](auto* array, const auto& values) {
        CUEMBED_UNROLL
        for (int j = 0; j < sort_lane_keys; ++j) {
          if (entries[j] >= 0) array[entries[j]] = values[j];
        }
      };
      const LaneKeys bags = bags_of(positions);
      if (runs.positions != nullptr) {
        scatter(runs.positions, positions);
      } else if (runs.weights.dtype == DType::float64) {
        scatter(static_cast<double*>(runs.weights.data),
                gather_typed<double, double>(lookups.weights.data, positions));
      } else {
        scatter(static_cast<float*>(runs.weights.data),
                gather_weights<float>(lookups.weights, positions));
      }
      scatter(runs.bags, bags);
    });
  }

  __device__ __forceinline__ void number_runs(const Stretch& stretch) const {
    const BlockTally tally = threadIdx.x < gridDim.x ? scratch.tallies[threadIdx.x] : BlockTally{};
    const auto end = ceil_div<std::uint32_t>(stretch.end, 32);
    std::uint32_t before = scan_block(threadIdx.x < blockIdx.x ? tally.runs : 0).total;
    for (std::uint32_t first = stretch.begin / 32; first < end && stretch.begin < stretch.end;
         first += sort_threads) {
      const std::uint32_t word = first + threadIdx.x;
      const Scanned scanned = scan_block(word < end ? __popc(runs.words[word].ends) : 0);
      if (word < end) runs.words[word].runs_before = before + scanned.before;
      before += scanned.total;
    }
    if (blockIdx.x != gridDim.x - 1) return;
    const auto entries = static_cast<std::int32_t>(scan_block(tally.entries).total);
    const int faulty = __syncthreads_or(static_cast<int>(tally.faulty));
    if (threadIdx.x == 0) *runs.summary = {entries, static_cast<std::int32_t>(before), faulty != 0};
  }
};

// A template, like the next, so that only its callers compile the kernel.
template <class Job = SortByRow>
void sort_by_row(CudaContext& context, const Lookups& lookups, const Runs& runs) {
  const bool is_csr = lookups.layout == Layout::csr;
  const Job job{lookups,
                runs,
                context.report,
                Divisor(lookups.hotness),
                take_sort_scratch(context, lookups.nnz),
                is_csr ? context.take<std::uint32_t>(lookups.nnz) : nullptr,
                bit_width(lookups.num_rows)};
  launch_phases(context, job, lookups.nnz, job.phase_count());
}

/// Bad bag ids get the key `batch`, which leaves them after the last offset.
struct SortByBag {
  Lookups lookups;
  Reporter report;
  GroupedBags grouped;
  SortScratch scratch;
  int key_bits;

  int phase_count() const { return 2 * sort_passes(key_bits) + 1; }

  __device__ __forceinline__ void operator()(Phases& phases) const {
    if (phases.shares_next()) check_cuts(lookups, report);
    sort_pairs(phases, *this, lookups.nnz, key_bits, scratch, {grouped.bags, grouped.order});
    if (phases.next()) find_offsets();
  }

  __device__ __forceinline__ LaneKeys keys(const KeyPositions& at, bool /*is_first*/) const {
    const auto bags = gather(lookups.cuts, at);
    LaneKeys keys;
    CUEMBED_UNROLL
    for (int j = 0; j < sort_lane_keys; ++j) {
      keys[j] = static_cast<std::uint32_t>(lookups.in_batch(bags[j]) ? bags[j] : lookups.batch);
    }
    return keys;
  }

  __device__ LaneKeys values(const KeyPositions& at) const { return cast<std::uint32_t>(at); }

 private:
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
  const Job job{lookups, context.report, take_grouped_bags(context, lookups),
                take_sort_scratch(context, lookups.nnz), bit_width(lookups.batch)};
  launch_phases(context, job, lookups.nnz, job.phase_count());
  Lookups ordered = lookups;
  ordered.layout = Layout::csr;
  ordered.cuts = job.grouped.offsets;
  ordered.order = reinterpret_cast<const std::int32_t*>(job.grouped.order);
  ordered.partial = true;
  return ordered;
}

}  // namespace cuembed::detail::cuda

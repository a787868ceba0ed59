// The runs of a transpose as a stream of items. See item_streams.cuh.
#pragma once

#include "cuembed/detail/cuda/copy/clear.cuh"
#include "cuembed/detail/cuda/reduce/chunks/item_streams.cuh"
#include "cuembed/detail/engine/transposed.hpp"

namespace cuembed::detail::cuda {

/// The sorted entries of a transpose: an item for each, naming its bag's row of the gradient.
///
/// Hot rows get no pass of their own. On an H100, a step on 4M very skewed lookups of 512 bytes
/// takes 652 us. With 254 rows kept out of the sort, and summed by tensor cores from a matrix of
/// bits, it took 616; with 64 summed in shared memory, 849. With less skew, shorter bags or
/// narrower rows both ways lost, and would about tie if finding the rows were free. Summing a
/// table of 16 rows in shared memory, with no sort, only tied, since a small sort runs beside the
/// forward. Reading the longest runs through the L1 cache cost more than it spared this walk.
struct RunItems {
  using Cursor = EntryCursor;

  RunSegments segments;
  Reporter report;

  __device__ std::uint32_t size() const { return segments.entries(); }
  __device__ Cursor seek(Chunk chunk, LaneGroups groups, int slice) const {
    return Cursor::of(chunk, size(), groups, slice == 0);
  }

  template <class Weight>
  __device__ __forceinline__ LaneItems<Weight> read(Cursor& cursor) const {
    const TransposedView& transposed = segments.transposed;
    LaneItems<Weight> items;
    items.count = cursor.count();
    const LanePositions entries =
        consecutive_positions(segments.table.first_entry + cursor.next, items.count);
    cursor.next += items.count;
    const auto bags =
        gather_typed<std::uint32_t, std::uint32_t, Use::once>(transposed.bags, entries);
    vec<std::uint32_t, lane_items> rows{};
    if (!segments.compressed || cursor.names_rows) {
      rows = gather_typed<std::uint32_t, std::uint32_t, Use::once>(transposed.rows, entries);
    }
    RunWord words[lane_items] = {};
    CUEMBED_UNROLL
    for (int j = 0; j < lane_items; ++j) {
      if (entries[j] >= 0) words[j] = *in_global(transposed.words + entries[j] / 32);
    }

    items.weight = gather_weights<Weight>(transposed.weights, entries);
    if (transposed.factor != nullptr) {
      const auto factor = static_cast<Weight>(*in_global(transposed.factor));
      CUEMBED_UNROLL
      for (int j = 0; j < lane_items; ++j) items.weight[j] *= factor;
    }
    items.position = transposed.positions != nullptr
                         ? gather_typed<std::int32_t, std::int32_t>(transposed.positions, entries)
                         : entries;
    CUEMBED_UNROLL
    for (int j = 0; j < lane_items; ++j) {
      items.id[j] = entries[j] >= 0 ? std::int64_t{bags[j]} : -1;
      if (!words[j].ends_run(entries[j] & 31)) continue;
      const std::uint32_t row = rows[j] - segments.table.first_row;
      const std::uint32_t slot = words[j].run_of(entries[j] & 31) - segments.table.first_run;
      items.ends[j] = segments.compressed ? claim_slot(slot, row, cursor.names_rows) : row;
      if (segments.numbers_by_entry) items.ends[j] = entries[j];
    }
    if (transposed.totals != nullptr) divide_by_totals(items, cast<std::int32_t>(items.id));
    return items;
  }

  /// Completes a compressed gradient: its count, its mark and its unused rows.
  __device__ void finish(GridStride grid) const {
    if (!segments.compressed) return;
    if (grid.first == 0) report(segments.summarize());
    const OutMatrix& values = segments.grad.values;
    const std::int64_t used = segments.distinct_rows();
    for (std::int64_t slot = used + grid.first; slot < values.rows; slot += grid.step) {
      segments.grad.rows.set(slot, -1);
    }
    if (used < values.rows) zero_rows_from(values, used, grid);
  }

 private:
  __device__ std::uint32_t claim_slot(std::uint32_t slot, std::uint32_t row,
                                      bool names_rows) const {
    // Past the gradient's capacity no segment ends, so those entries pile up in a last carry that
    // nothing reads.
    if (slot >= segments.grad.values.rows) return no_segment;
    if (names_rows) segments.grad.rows.set(slot, row);
    return slot;
  }

  template <class Weight>
  __device__ __forceinline__ void divide_by_totals(LaneItems<Weight>& items,
                                                   const LanePositions& bags) const {
    const auto totals = gather_typed<Weight, double>(segments.transposed.totals, bags);
    CUEMBED_UNROLL
    for (int j = 0; j < lane_items; ++j) {
      if (totals[j] == 0) items.id[j] = -1;
      items.weight[j] /= totals[j];
    }
  }
};

}  // namespace cuembed::detail::cuda

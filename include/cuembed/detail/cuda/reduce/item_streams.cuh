// The segments of a gather-reduce as one stream of items, which a warp reads a round at a time.
//
// An item may name a source row, and may end a segment. A stream has:
//   size()                       its items, known on the device
//   seek(first, slice)           a cursor for reading from there on
//   read<Weight>(cursor, first, count)   a round; lane l gets items l, l + 32, ...
//   finish(threads)              other work that all the stream's blocks do once
#pragma once

#include <cstdint>

#include "cuembed/detail/cuda/reduce/staging.cuh"
#include "cuembed/detail/engine/transposed.hpp"

namespace cuembed::detail::cuda {

inline constexpr int round_items = lane_items * warp_lanes;
inline constexpr std::uint32_t no_segment = 0xffffffffU;

__device__ inline bool names_any(const vec<std::uint32_t, quad_items>& segments) {
  return (segments[0] & segments[1] & segments[2] & segments[3]) != no_segment;
}

using LanePositions = vec<std::int32_t, lane_items>;

template <class Weight>
struct LaneItems : LaneEntries<Weight, lane_items> {
  vec<std::uint32_t, lane_items> ends = vec<std::uint32_t, lane_items>::filled(no_segment);
};

/// Returns this lane's share of `count` consecutive positions, and -1 for those past them.
__device__ inline LanePositions consecutive_positions(std::uint32_t first, int count) {
  LanePositions positions;
  CUEMBED_UNROLL
  for (int j = 0; j < lane_items; ++j) {
    const int i = j * warp_lanes + lane_id();
    positions[j] = i < count ? static_cast<std::int32_t>(first + i) : -1;
  }
  return positions;
}

/// Bags as a merge path: a bag's indices, and then one more item that ends it. An empty bag is thus
/// work like any other. With bad offsets the items mean nothing, but all stay in range.
struct BagItems {
  struct Cursor {
    std::int32_t first_offset;
    std::uint32_t bags_ended;
  };

  Lookups lookups;
  Reporter report;

  __device__ std::uint32_t size() const {
    return max(lookups.begin_of(lookups.batch) - lookups.begin_of(0), 0) +
           static_cast<std::uint32_t>(lookups.batch);
  }

  __device__ Cursor seek(std::uint32_t first, int /*slice*/) const {
    const std::int32_t start = lookups.begin_of(0);
    const auto ends_later = [&](std::uint32_t bag) { return end_item(bag, start) >= first; };
    return {start, first_where(lookups.batch, ends_later)};
  }

  /// A set's offsets are checked as a whole, beforehand.
  __device__ void finish(GridStride /*threads*/) const {
    if (lookups.feature < 0) check_bags(lookups, report);
  }

  template <class Weight>
  __device__ __forceinline__ LaneItems<Weight> read(Cursor& cursor, std::uint32_t first,
                                                    int count) const {
    const vec<std::uint32_t, lane_items> ends = find_ends(cursor, first, count);
    LaneItems<Weight> items;
    CUEMBED_UNROLL
    for (int j = 0; j < lane_items; ++j) {
      const int i = j * warp_lanes + lane_id();
      const std::uint32_t bag = cursor.bags_ended + __popc(ends[j] & lanes_below());
      const std::uint32_t position = cursor.first_offset + (first + i) - bag;
      const bool is_end = ((ends[j] >> lane_id()) & 1U) != 0;
      const bool is_entry =
          i < count && !is_end && position < static_cast<std::uint32_t>(lookups.nnz);
      items.position[j] = is_entry ? static_cast<std::int32_t>(position) : -1;
      if (is_end) items.ends[j] = bag;
      cursor.bags_ended += __popc(ends[j]);
    }
    if (lookups.order != nullptr) {
      CUEMBED_UNROLL
      for (int j = 0; j < lane_items; ++j) {
        if (items.position[j] >= 0) items.position[j] = lookups.order[items.position[j]];
      }
    }
    read_entries(lookups, report, items);
    return items;
  }

 private:
  __device__ std::uint32_t end_item(std::uint32_t bag, std::int32_t first_offset) const {
    return max(lookups.begin_of(bag + 1) - first_offset, 0) + bag;
  }

  /// Returns a bit for each item of the round, which is set if the item ends a bag.
  __device__ __forceinline__ vec<std::uint32_t, lane_items> find_ends(const Cursor& cursor,
                                                                      std::uint32_t first,
                                                                      int count) const {
    vec<std::uint32_t, lane_items> ends{};
    for (int step = 0; step < lane_items; ++step) {
      const std::uint32_t bag = cursor.bags_ended + step * warp_lanes + lane_id();
      const bool exists = bag < static_cast<std::uint32_t>(lookups.batch);
      const std::uint32_t item = exists ? end_item(bag, cursor.first_offset) - first : no_segment;
      const bool in_round = item < static_cast<std::uint32_t>(count);
      CUEMBED_UNROLL
      for (int j = 0; j < lane_items; ++j) {
        ends[j] |= or_of_lanes(in_round && item / warp_lanes == j ? 1U << (item % warp_lanes) : 0U);
      }
      if (!__all_sync(all_lanes, in_round)) break;
    }
    return ends;
  }
};

__device__ inline void zero_rows_from(const OutMatrix& m, std::int64_t first_row, GridStride grid) {
  const std::int64_t row_bytes = m.width * size_of(m.dtype);
  const std::int64_t pitch = m.stride * size_of(m.dtype);
  char* const first = static_cast<char*>(m.data) + first_row * pitch;
  const auto fill = [&](auto zero) {
    using Piece = decltype(zero);
    const std::int64_t pieces = row_bytes / sizeof(Piece);
    for (std::int64_t i = grid.first; i < (m.rows - first_row) * pieces; i += grid.step) {
      const std::int64_t row = pitch == row_bytes ? 0 : i / pieces;
      reinterpret_cast<Piece*>(first + row * pitch)[i - row * pieces] = zero;
    }
  };
  const bool aligned = (reinterpret_cast<std::uintptr_t>(first) | row_bytes | pitch) % 16 == 0;
  aligned ? fill(uint4{}) : fill(std::uint16_t{});
}

/// The sorted entries of a transpose: an item for each, naming its bag's row of the gradient.
struct RunItems {
  struct Cursor {
    bool names_rows;  // one slice is enough to write a compressed gradient's rows
  };

  RunSegments segments;
  Reporter report;

  __device__ std::uint32_t size() const { return segments.entries(); }
  __device__ Cursor seek(std::uint32_t /*first*/, int slice) const { return {slice == 0}; }

  template <class Weight>
  __device__ __forceinline__ LaneItems<Weight> read(Cursor& cursor, std::uint32_t first,
                                                    int count) const {
    const TransposedView& transposed = segments.transposed;
    const LanePositions entries = consecutive_positions(segments.table.first_entry + first, count);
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

    LaneItems<Weight> items;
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

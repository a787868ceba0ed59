// The jobs of lists.hpp that copy rows between a cache and its table, or that reset and read its
// bookkeeping.
#pragma once

#include <cstring>

#include "cuembed/detail/engine/row_jobs.hpp"
#include "cuembed/detail/tables/cache/lists.hpp"

namespace cuembed::detail {

/// Copies in pieces of `unit` bytes. A thread takes the same pieces of a slot in either direction,
/// so a write-back and the fetch after it need no barrier between them.
CUEMBED_HD void copy_bytes(void* to, const void* from, std::int64_t bytes,
                           [[maybe_unused]] std::int64_t unit, [[maybe_unused]] ThreadGroup group) {
#if defined(__CUDA_ARCH__)
  const auto copy = [&](auto zero) {
    using Piece = decltype(zero);
    for (std::int64_t i = group.member; i < bytes / std::int64_t{sizeof(Piece)}; i += group.size) {
      static_cast<Piece*>(to)[i] = static_cast<const Piece*>(from)[i];
    }
  };
  if (unit == 16) return copy(uint4{});
  if (unit >= 4) return copy(std::uint32_t{});
  unit == 2 ? copy(std::uint16_t{}) : copy(std::uint8_t{});
#else
  std::memcpy(to, from, bytes);
#endif
}

struct StoredRow {
  const RowStore& store;
  std::uint32_t row;

  CUEMBED_HD char* address(const CacheView& cache) const {
    return static_cast<char*>(store.rows.data) + row * store.rows.stride * cache.stride_unit;
  }
};

CUEMBED_HD void copy_row(const CacheView& cache, StoredRow to, StoredRow from, ThreadGroup group) {
  copy_bytes(to.address(cache), from.address(cache), cache.row_bytes,
             cache.combined.stride * cache.stride_unit, group);
  const std::int64_t width = cache.combined.width;
  for (int plane = 0; plane < cache.state.planes; ++plane) {
    copy_bytes(to.store.state.plane(plane) + to.row * width,
               from.store.state.plane(plane) + from.row * width, 4 * width, width % 4 == 0 ? 16 : 4,
               group);
  }
  if (cache.state.has_row_state && group.member == 0) {
    to.store.state.rows[to.row] = from.store.state.rows[from.row];
  }
}

/// A slot that has been given to another row, but still holds the old one.
struct RowMove {
  const CacheView* cache;
  std::uint32_t slot;
  /// The row to write back, or `no_row` if the old one has not changed.
  std::uint32_t written_row;
};

struct MoveRows {
  const RowMove* moves;

  CUEMBED_HD void operator()(std::int64_t i, ThreadGroup group, CacheCounts& /*counts*/) const {
    const RowMove move = moves[i];
    const CacheView& cache = *move.cache;
    const StoredRow slot{cache.cached, move.slot};
    if (move.written_row != no_row) copy_row(cache, {cache.host, move.written_row}, slot, group);
    copy_row(cache, slot, {cache.host, cache.slots[move.slot].row}, group);
  }
};

// These three run for each slot.

struct WriteBackSlot {
  CacheView cache;

  CUEMBED_HD void operator()(std::int64_t i, ThreadGroup group, CacheCounts& /*counts*/) const {
    const CacheSlot slot = cache.slots[i];
    if (!slot.mark.is_dirty()) return;
    copy_row(cache, {cache.host, slot.row}, {cache.cached, static_cast<std::uint32_t>(i)}, group);
  }
};

struct MarkSlotClean {
  CacheView cache;

  CUEMBED_HD void operator()(std::int64_t i, ThreadGroup /*group*/, CacheCounts& counts) const {
    if (!cache.slots[i].mark.is_dirty()) return;
    cache.slots[i].mark.word &= ~SlotMark::dirty_bit;
    counts.add<Counted::written_back>(cache);
  }
};

struct EmptySlot {
  CacheView cache;

  CUEMBED_HD void operator()(std::int64_t i, ThreadGroup /*group*/, CacheCounts& /*counts*/) const {
    cache.slots[i] = {no_row, {0}};
    cache.wanted[i] = no_row;
  }
};

// These two run once, under `for_each`.

template <class T>
struct SetValue {
  T* target;
  T value;

  CUEMBED_HD void operator()(std::int32_t /*only*/) const { *target = value; }
};

struct WriteStats {
  const CacheCounters* counters;
  CacheStats* stats;

  CUEMBED_HD void operator()(std::int32_t /*only*/) const { *stats = counters->stats(); }
};

}  // namespace cuembed::detail

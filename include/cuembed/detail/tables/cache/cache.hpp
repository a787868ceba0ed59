// A set-associative cache of a table's rows. A row may lie in any slot of one bucket, which has up
// to 32 of them, its ways. This file says which bucket that is, and which row gives way to a new
// one.
#pragma once

#include <cstdint>
#include <optional>

#include "cuembed/detail/base/atomics.hpp"
#include "cuembed/detail/base/lookups.hpp"
#include "cuembed/detail/engine/rounding.hpp"
#include "cuembed/detail/tables/quantized/formats.hpp"
#include "cuembed/detail/tables/state.hpp"

namespace cuembed {

/// What a cache has done since it was made.
struct CacheStats {
  /// The lookups of forward. A miss reads the table; a row that was fetched is a hit from then on,
  /// within the same batch too.
  std::int64_t hits;
  std::int64_t misses;
  /// The misses that found no slot.
  std::int64_t bypasses;
  /// These three count rows: those that a prefetch read, those that lost their slot, and those
  /// written back to the table.
  std::int64_t prefetches;
  std::int64_t evictions;
  std::int64_t write_backs;
};

}  // namespace cuembed

namespace cuembed::detail {

inline constexpr std::uint32_t no_row = UINT32_MAX;
inline constexpr int most_ways = 32;

/// A slot's use count, dirty bit and time of last use. They share one word, so that all the threads
/// that note the same use write the same value, and need no atomic.
struct SlotMark {
  static constexpr std::uint32_t most_uses = 63;
  static constexpr int time_shift = 7;
  static constexpr std::uint32_t dirty_bit = 64;
  static constexpr std::uint32_t oldest = UINT32_MAX >> time_shift;

  std::uint32_t word;

  /// How many batches have named the row. When a count reaches the most, all in its bucket are
  /// halved.
  CUEMBED_HD std::uint32_t uses() const { return word & most_uses; }
  CUEMBED_HD bool is_dirty() const { return (word & dirty_bit) != 0; }
  CUEMBED_HD std::uint32_t age(std::uint32_t now) const {
    return (now - (word >> time_shift)) & oldest;
  }

  CUEMBED_HD SlotMark with(std::uint32_t now, std::uint32_t new_uses) const {
    return {now << time_shift | (word & dirty_bit) | smaller(new_uses, +most_uses)};
  }
  CUEMBED_HD SlotMark halved() const { return with(word >> time_shift, uses() / 2); }
};

struct alignas(8) CacheSlot {
  std::uint32_t row;
  SlotMark mark;
};

/// What a cache counts. Each lookup is a hit, `fetched` or `bypassed`.
enum class Counted : std::uint8_t { lookups, fetched, bypassed, prefetched, evicted, written_back };
inline constexpr int counted_kinds = 6;

struct CacheCounters {
  /// Each forward adds 2. A prefetch happens at the odd time after the last.
  std::uint32_t clock;
  std::uint64_t totals[counted_kinds];

  CUEMBED_HD CacheStats stats() const {
    const auto of = [&](Counted kind) {
      return static_cast<std::int64_t>(totals[static_cast<int>(kind)]);
    };
    const std::int64_t misses = of(Counted::fetched) + of(Counted::bypassed);
    return {of(Counted::lookups) - misses, misses,
            of(Counted::bypassed),         of(Counted::prefetched),
            of(Counted::evicted),          of(Counted::written_back)};
  }
};

/// Rows with their optimizer's state. Quantized rows are here `as_planned`.
struct RowStore {
  OutMatrix rows;
  StateView state = {};
};

/// Turns a row of the slots, or of the table, into a row of `CacheView::combined`.
struct CombinedRows {
  std::int64_t first = 0;
  std::int64_t step = 0;

  CUEMBED_HD std::int64_t operator[](std::uint32_t row) const { return first + row * step; }
};

/// A row's bucket, its number among the rows that map to that bucket, and the way that it prefers.
struct RowHome {
  std::uint32_t bucket;
  std::uint32_t tag;
  std::uint32_t way;
};

struct CacheView {
  RowStore cached;
  RowStore host;
  StateShape state;
  /// One matrix that spans both the slots and the table, with a row starting at every aligned
  /// address between them. Each entry gets an index into it, so the engines read hits and misses
  /// alike and need no kernel for a cache.
  OutMatrix combined;
  CombinedRows cached_rows;
  CombinedRows host_rows;
  std::int64_t row_bytes = 0;
  /// The bytes that the matrices' strides count in: those of an element, or 1 for quantized rows.
  std::int64_t stride_unit = 0;

  std::uint32_t buckets = 0;
  std::uint32_t ways = 0;
  CacheSlot* slots = nullptr;
  /// While a call runs, the rows that ask for a slot in each bucket; see `ask_for`.
  std::uint32_t* wanted = nullptr;
  CacheCounters* counters = nullptr;

  CUEMBED_HD std::uint32_t slot_count() const { return buckets * ways; }

  /// Every `buckets` consecutive rows map one to each bucket, so a cache as large as its table
  /// holds all of it. Each such range is rotated by its own amount, so that no stride of ids crowds
  /// one bucket.
  CUEMBED_HD RowHome home_of(std::uint32_t row) const {
    const std::uint32_t tag = row / buckets;
    const std::uint32_t turned = row % buckets + turn_of(tag);
    return {turned < buckets ? turned : turned - buckets, tag, tag % ways};
  }

  CUEMBED_HD std::uint32_t row_at(std::uint32_t bucket, std::uint32_t tag) const {
    return tag * buckets + (bucket + buckets - turn_of(tag)) % buckets;
  }

  /// The slot of the i-th way from the preferred one on.
  CUEMBED_HD std::uint32_t slot_at(RowHome home, std::uint32_t i) const {
    const std::uint32_t way = home.way + i;
    return home.bucket * ways + (way < ways ? way : way - ways);
  }

  /// The row's slot, or `no_row`.
  CUEMBED_HD std::uint32_t find(std::uint32_t row) const {
    const RowHome home = home_of(row);
    for (std::uint32_t i = 0; i < ways; ++i) {
      if (slots[slot_at(home, i)].row == row) return slot_at(home, i);
    }
    return no_row;
  }

  /// Asks a bucket for a slot. The bucket keeps the `ways` smallest of the distinct keys that it is
  /// given, in order, whatever the threads' timing. Returns true for the first thread to ask that
  /// bucket.
  CUEMBED_HD bool ask_for(std::uint32_t bucket, std::uint32_t key) const {
    bool is_first = false;
    for (std::uint32_t i = 0; i < ways && key != no_row; ++i) {
      std::uint32_t& word = wanted[bucket * ways + i];
      std::uint32_t held = load_relaxed(word);
      if (held > key) held = atomic_min(word, key);
      if (held == key) break;
      is_first = is_first || (i == 0 && held == no_row);
      key = larger(held, key);
    }
    return is_first;
  }

  /// Returns the slot for a new row, or `no_row`. That is an empty one, or else the one with the
  /// fewest uses, and among those the oldest. Rows up to the age of `in_use` stay.
  CUEMBED_HD std::uint32_t victim(RowHome home, std::uint32_t now, std::uint32_t in_use) const {
    std::uint32_t best = no_row;
    std::uint32_t least_worth = UINT32_MAX;
    for (std::uint32_t i = 0; i < ways; ++i) {
      const CacheSlot slot = slots[slot_at(home, i)];
      if (slot.row == no_row) return slot_at(home, i);
      const std::uint32_t age = slot.mark.age(now);
      const std::uint32_t worth = (slot.mark.uses() + 1) * (SlotMark::oldest + 1) - age;
      if (age <= in_use || worth >= least_worth) continue;
      best = slot_at(home, i);
      least_worth = worth;
    }
    return best == no_row || is_protected(home.bucket, slots[best].mark.uses()) ? no_row : best;
  }

  CUEMBED_HD void halve_uses_if_due(std::uint32_t bucket) const {
    if (count_with_uses(bucket, SlotMark::most_uses) == 0) return;
    for (std::uint32_t i = bucket * ways; i < (bucket + 1) * ways; ++i) {
      slots[i].mark = slots[i].mark.halved();
    }
  }

 private:
  CUEMBED_HD std::uint32_t turn_of(std::uint32_t tag) const {
    return static_cast<std::uint32_t>(std::uint64_t{scramble_word(tag)} * buckets >> 32);
  }

  CUEMBED_HD std::uint32_t count_with_uses(std::uint32_t bucket, std::uint32_t least) const {
    std::uint32_t count = 0;
    for (std::uint32_t i = bucket * ways; i < (bucket + 1) * ways; ++i) {
      count += slots[i].mark.uses() >= least ? 1 : 0;
    }
    return count;
  }

  /// A scan of rows that are used once must not flush the cache, but new rows need a way in. So
  /// rows that were used again may keep half of a bucket, and an eighth more each time their uses
  /// double, up to seven eighths.
  CUEMBED_HD bool is_protected(std::uint32_t bucket, std::uint32_t uses) const {
    return uses > 1 && 8 * count_with_uses(bucket, uses) <= ways * smaller(bit_width(uses) + 2, 7);
  }
};

/// What the host knows of a cache. Kernels read the view from `on_device`, on the cache's device.
struct Cache {
  CacheView view;
  CacheView* on_device = nullptr;
  Buffer storage;
  std::optional<Quantization> quantization;
  bool on_gpu = false;
};

}  // namespace cuembed::detail

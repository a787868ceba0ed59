// What admission and eviction remember.
//
// Time passes in periods: an update ends one, and so does `unpin`. A step is all the periods from
// one update to the next. All the threads that note a use in one period write the same value, so
// they need no atomics, and a lookup that is repeated changes nothing more.
#pragma once

#include <cstdint>

#include "cuembed/detail/tables/dynamic/id_map.hpp"

namespace cuembed {

/// Which row gives way in a table with `max_rows`.
enum class Evict : std::uint8_t {
  lru,  // the one that was named longest ago
  lfu,  // the one that the fewest steps have named, and among those the oldest
};

namespace detail {

struct TableClock {
  std::uint32_t period = 1;
  /// The first period of this step.
  std::uint32_t step_start = 1;
  std::uint32_t steps = 0;
};

/// How often and when a row was named. A free row has zeros.
struct RowUsage {
  /// Set while an `assign` that names the row is running.
  static constexpr std::uint32_t held = 1U << 31;
  static constexpr int age_bits = 20;
  static constexpr std::uint32_t most_uses = (1U << (32 - age_bits)) - 1;

  std::uint32_t uses;
  std::uint32_t last_period;

  CUEMBED_HD static RowUsage from(std::uint64_t word) {
    return {static_cast<std::uint32_t>(word >> 32), static_cast<std::uint32_t>(word)};
  }
  CUEMBED_HD std::uint64_t word() const { return std::uint64_t{uses} << 32 | last_period; }

  CUEMBED_HD std::uint32_t age(TableClock now) const { return now.period - last_period; }
  CUEMBED_HD bool may_go(TableClock now) const { return uses != 0 && uses < held && age(now) != 0; }

  CUEMBED_HD RowUsage named(TableClock now) const {
    const bool is_counted = age(now) <= now.period - now.step_start;
    return {is_counted ? uses : smaller(uses + 1, +most_uses), now.period};
  }

  /// An assigned row counts as recent, but is not pinned by that.
  CUEMBED_HD RowUsage assigned(TableClock now) const {
    return {uses & ~held, age(now) == 0 ? now.period : now.period - 1};
  }

  /// The row of the least worth goes first.
  CUEMBED_HD std::uint32_t worth(Evict rule, TableClock now) const {
    constexpr std::uint32_t oldest = (1U << age_bits) - 1;
    return rule == Evict::lru ? ~age(now) : uses << age_bits | (oldest - smaller(age(now), oldest));
  }
};

/// A count-min sketch of how many steps have named each id that has no row. Ids that share cells
/// raise each other's counts, so an id may be admitted early, but never late.
struct AdmissionCounts {
  static constexpr int count_bits = 8;
  static constexpr std::uint32_t most_count = (1U << count_bits) - 1;

  /// Each holds the last step that raised it, above its count.
  std::uint32_t* cells = nullptr;
  std::uint32_t cell_count = 0;
  std::uint32_t admit_after = 1;

  /// Counts this step for the id, and returns whether it is now due for a row.
  CUEMBED_HD bool admits(std::uint64_t id, TableClock now) const {
    if (admit_after == 1) return true;
    const std::uint32_t stamp = (now.steps + 1) << count_bits;
    bool is_due = true;
    CUEMBED_UNROLL
    for (int i = 0; i < 3; ++i) {
      id = scramble(id);
      std::uint32_t& cell = cells[hash_below(id, cell_count)];
      const std::uint32_t held = load_relaxed(cell);
      std::uint32_t count = held & most_count;
      if (count < admit_after && held - count != stamp) store_relaxed(cell, stamp | ++count);
      is_due = is_due && count >= admit_after;
    }
    return is_due;
  }
};

}  // namespace detail
}  // namespace cuembed

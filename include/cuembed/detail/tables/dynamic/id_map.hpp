// The hash map from raw ids to rows.
//
// A bucket is one cache line. An id whose own bucket is full goes to the next one with room, and
// each bucket counts the ids that have passed over it. A search stops where that count is zero, so
// an erased id needs no tombstone, and the map never has to be cleaned.
//
// Which cell an id gets depends on the threads' timing, but no result shows it. Searches may run
// beside searches or erasures, and insertions only beside insertions.
#pragma once

#include <cstdint>

#include "cuembed/detail/base/atomics.hpp"
#include "cuembed/detail/base/lookups.hpp"
#include "cuembed/detail/engine/rounding.hpp"

namespace cuembed::detail {

/// All zeros is an empty bucket, so no id has to be reserved.
struct alignas(64) IdBucket {
  static constexpr int cells = 5;

  std::uint64_t ids[cells];
  /// Each cell's row plus one, or 0 if the cell is empty.
  std::uint32_t tags[cells];
  std::uint32_t passed_over;
};

/// Spreads a hash evenly over the numbers below `count`.
CUEMBED_HD std::uint32_t hash_below(std::uint64_t hash, std::uint32_t count) {
  return static_cast<std::uint32_t>((hash >> 32) * count >> 32);
}

struct IdMap {
  IdBucket* buckets = nullptr;
  std::uint32_t bucket_count = 0;
  /// Random, so that nobody can choose ids that collide.
  std::uint64_t salt = 0;

  /// In a full table a bucket holds three ids on average, and one in twelve overflows.
  static std::uint32_t buckets_for(std::int64_t rows) {
    return static_cast<std::uint32_t>(rows / 3 + 1);
  }

  CUEMBED_HD std::uint64_t hash(std::uint64_t id) const { return scramble(id ^ salt); }
  CUEMBED_HD std::uint32_t home_of(std::uint64_t id) const {
    return hash_below(hash(id), bucket_count);
  }

  /// The id's row, or `absent_row`.
  CUEMBED_HD std::int64_t find(std::uint64_t id, std::uint32_t home) const {
    std::uint32_t number = home;
    do {
      const IdBucket bucket = buckets[number];
      std::uint32_t tag = 0;
      CUEMBED_UNROLL
      for (int i = 0; i < IdBucket::cells; ++i) tag |= bucket.ids[i] == id ? bucket.tags[i] : 0;
      if (tag != 0 || bucket.passed_over == 0) return std::int64_t{tag} - 1;
      number = next(number);
    } while (number != home);
    return absent_row;
  }

  /// The id must be new to the map.
  CUEMBED_HD void insert(std::uint64_t id, std::uint32_t row) const {
    for (std::uint32_t number = home_of(id);; number = next(number)) {
      IdBucket& bucket = buckets[number];
      // The empty cells are listed first, so that a warp's lanes all make their atomics at once.
      std::uint32_t empty = 0;
      CUEMBED_UNROLL
      for (int i = 0; i < IdBucket::cells; ++i)
        empty |= load_relaxed(bucket.tags[i]) == 0 ? 1U << i : 0;
      while (empty != 0) {
        const int cell = bit_width(empty) - 1;
        if (atomic_claim(bucket.tags[cell], row + 1) == 0) {
          bucket.ids[cell] = id;
          return;
        }
        empty ^= 1U << cell;
      }
      atomic_increment(bucket.passed_over);
    }
  }

  /// The id must be in the map, with this row.
  CUEMBED_HD void erase(std::uint64_t id, std::uint32_t row) const {
    for (std::uint32_t number = home_of(id);; number = next(number)) {
      IdBucket& bucket = buckets[number];
      int cell = -1;
      CUEMBED_UNROLL
      for (int i = 0; i < IdBucket::cells; ++i)
        cell = load_relaxed(bucket.tags[i]) == row + 1 ? i : cell;
      if (cell >= 0) return store_relaxed(bucket.tags[cell], 0);
      atomic_add(bucket.passed_over, UINT32_MAX);
    }
  }

 private:
  CUEMBED_HD std::uint32_t next(std::uint32_t bucket) const {
    return bucket + 1 < bucket_count ? bucket + 1 : 0;
  }
};

}  // namespace cuembed::detail

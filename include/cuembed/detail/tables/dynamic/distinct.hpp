// Finds, among some entries of a batch, the first that names each id of each table, and numbers
// those in the batch's order.
//
// The entries meet in a hash table, whose cell for an id keeps the lowest entry that comes to it.
#pragma once

#include "cuembed/detail/tables/dynamic/pass.hpp"

namespace cuembed::detail {

class DistinctIds {
 public:
  /// With `keeps_last`, the last entry of an id takes the place of its first.
  CUEMBED_HD DistinctIds(const OrderedIds& batch, const DistinctScratch& scratch,
                         bool keeps_last = false)
      : batch_(batch), scratch_(scratch), keeps_last_(keeps_last) {}

  /// `takes(entry)` says which entries count. They must be of dynamic tables. It ends in a `sync`.
  CUEMBED_CALLS_EITHER_SIDE
  template <class Grid, class Takes>
  CUEMBED_HD void find(Grid& grid, const Takes& takes) {
    const std::int64_t words = batch_.size() / 32 + 1;
    grid.for_each(scratch_.cell_count, [&](std::int64_t i) { scratch_.cells[i] = 0; });
    grid.for_each(words, [&](std::int64_t i) { scratch_.firsts.words[i] = 0; });
    grid.sync();
    grid.for_each_where(batch_.size(), takes, [&](std::int64_t entry) {
      scratch_.cell_of[entry] = enter(static_cast<std::uint32_t>(entry));
    });
    grid.sync();
    grid.for_each_where(batch_.size(), takes, [&](std::int64_t entry) {
      if (first_of(entry) == entry) atomic_add(scratch_.firsts.words[entry / 32], 1U << entry % 32);
    });
    grid.sync();
    scratch_.firsts.scan(grid, words);
  }

  /// The first entry with the same id as this one, which must be one that counts.
  CUEMBED_HD std::int64_t first_of(std::int64_t entry) const {
    return entry_of(scratch_.cells[scratch_.cell_of[entry]]);
  }
  CUEMBED_HD bool is_first(std::int64_t entry) const { return scratch_.firsts.has(entry); }
  /// How many first entries come before this one.
  CUEMBED_HD std::uint32_t rank(std::int64_t entry) const { return scratch_.firsts.rank(entry); }

 private:
  // A cell holds a key, of which the lowest wins. No key is 0, which marks an empty cell.
  CUEMBED_HD std::uint32_t key_of(std::uint32_t entry) const {
    return keeps_last_ ? ~entry : entry + 1;
  }
  CUEMBED_HD std::uint32_t entry_of(std::uint32_t key) const {
    return keeps_last_ ? ~key : key - 1;
  }

  /// Returns the cell of the entry's id.
  CUEMBED_HD std::uint32_t enter(std::uint32_t entry) const {
    const std::uint64_t id = batch_.id_of(entry);
    const int table = batch_.span_of(entry).table;
    const std::uint32_t key = key_of(entry);
    std::uint32_t cell = hash_below(batch_.dynamic(table)->map.hash(id), scratch_.cell_count);
    for (;; cell = cell + 1 < scratch_.cell_count ? cell + 1 : 0) {
      std::uint32_t held = load_relaxed(scratch_.cells[cell]);
      if (held == 0) held = atomic_claim(scratch_.cells[cell], key);
      if (held == 0) return cell;
      const std::uint32_t other = entry_of(held);
      if (batch_.id_of(other) != id || batch_.span_of(other).table != table) continue;
      if (key < held) atomic_min(scratch_.cells[cell], key);
      return cell;
    }
  }

  const OrderedIds& batch_;
  DistinctScratch scratch_;
  bool keeps_last_;
};

}  // namespace cuembed::detail

// The passes that take a batch through the caches of its tables. Each is a job of lists.hpp.
//
//   FindRows       notes the use of the rows that are cached; the others ask for a slot
//   AdmitRows      gives the slots out, with one thread for each bucket that was asked
//   MoveRows       writes the evicted rows back and fetches the new ones; see moves.hpp
//   FindNewRows    looks again for the entries that were missing
//
// No outcome depends on the order of the threads, so both back ends hold the same rows.
#pragma once

#include "cuembed/detail/tables/cache/moves.hpp"
#include "cuembed/detail/tables/lookups.hpp"

namespace cuembed::detail {

enum class Purpose : std::uint8_t {
  forward,
  prefetch,
  peek,  // changes and counts nothing
};

struct AskedBucket {
  const CacheView* cache;
  std::uint32_t bucket;
};

struct CachePass {
  TableLookups lookups;
  Purpose purpose;
  /// For each entry, its row in the cache's combined view, or in its table if that has no cache. It
  /// is -1 for an absent entry.
  std::int64_t* ids = nullptr;
  List<std::int32_t> missing;
  List<AskedBucket> asked;
  List<RowMove> moves;

  CUEMBED_HD std::uint32_t now(const CacheView& cache) const {
    return cache.counters->clock + (purpose == Purpose::prefetch ? 1 : 0);
  }

  /// XOR with this turns a tag into the key that asks for a slot, and back. It changes with each
  /// call, so that in a crowded bucket no row always comes last.
  CUEMBED_HD std::uint32_t salt(const CacheView& cache) const {
    return scramble_word(now(cache)) >> 1;
  }
};

template <class Memory>
CachePass take_cache_pass(Memory& memory, const Tables& tables, const TableLookups& lookups,
                          Purpose purpose) {
  const std::int64_t nnz = lookups.all.nnz;
  std::int64_t buckets = 0;
  std::int64_t slots = 0;
  for (const auto& cache : tables.caches) {
    buckets += cache->view.buckets;
    slots += cache->view.slot_count();
  }
  const auto take_list = [&](auto& list, std::int64_t most) {
    list.capacity = purpose == Purpose::peek ? 0 : std::min(most, nnz);
    list.items = memory.template take<std::decay_t<decltype(*list.items)>>(list.capacity);
    list.count = memory.template take<std::uint32_t>(1);
  };
  CachePass pass{lookups, purpose, nullptr, {}, {}, {}};
  if (purpose != Purpose::prefetch) pass.ids = memory.template take<std::int64_t>(nnz);
  take_list(pass.missing, purpose == Purpose::forward ? nnz : 0);
  take_list(pass.asked, buckets);
  take_list(pass.moves, slots);
  return pass;
}

/// Runs for each table: it empties the lists and advances the caches' clocks.
struct BeginPass {
  CachePass pass;

  CUEMBED_HD void operator()(std::int32_t table) const {
    if (table == 0) *pass.missing.count = *pass.asked.count = *pass.moves.count = 0;
    const CacheView* cache = pass.lookups.tables.table(table).cache;
    if (cache == nullptr || pass.purpose != Purpose::forward) return;
    store_relaxed(cache->counters->clock, load_relaxed(cache->counters->clock) + 2);
  }
};

template <class Report>
struct FindRows {
  CachePass pass;
  Report report;

  CUEMBED_HD void operator()(std::int64_t i, ThreadGroup /*group*/, CacheCounts& counts) const {
    const auto position = static_cast<std::int32_t>(i);
    const Entry entry = pass.lookups.entry(position, report);
    std::int64_t id = larger(entry.row, +absent_row);
    if (entry.row >= 0 && entry.table.cache != nullptr) {
      const CacheView& cache = *entry.table.cache;
      const auto row = static_cast<std::uint32_t>(entry.row);
      const std::uint32_t slot = cache.find(row);
      id = slot != no_row ? cache.cached_rows[slot] : cache.host_rows[row];
      if (pass.purpose == Purpose::forward) counts.add<Counted::lookups>(cache);
      if (pass.purpose != Purpose::peek) {
        slot != no_row ? note_use(cache, slot) : ask(cache, row, position);
      }
    }
    if (pass.ids != nullptr) pass.ids[position] = id;
  }

 private:
  CUEMBED_HD void note_use(const CacheView& cache, std::uint32_t slot) const {
    std::uint32_t& word = cache.slots[slot].mark.word;
    const SlotMark mark{load_relaxed(word)};
    const std::uint32_t now = pass.now(cache);
    if (mark.age(now) == 0) return;
    store_relaxed(word, mark.with(now, mark.uses() + (pass.purpose == Purpose::forward)).word);
  }

  CUEMBED_HD void ask(const CacheView& cache, std::uint32_t row, std::int32_t position) const {
    const RowHome home = cache.home_of(row);
    if (cache.ask_for(home.bucket, home.tag ^ pass.salt(cache)))
      pass.asked.append({&cache, home.bucket});
    if (pass.purpose == Purpose::forward) pass.missing.append(position);
  }
};

struct AdmitRows {
  CachePass pass;

  CUEMBED_HD void operator()(std::int64_t i, ThreadGroup /*group*/, CacheCounts& counts) const {
    const AskedBucket asked = pass.asked.items[i];
    const CacheView cache = *asked.cache;
    const bool is_forward = pass.purpose == Purpose::forward;
    const std::uint32_t now = pass.now(cache);
    // A forward spares what was prefetched for it. A prefetch spares the last forward's rows, and
    // what was prefetched before that, which may be for the next.
    const std::uint32_t in_use = is_forward ? 1 : 2;
    cache.halve_uses_if_due(asked.bucket);
    std::uint32_t* const wanted = cache.wanted + std::size_t{asked.bucket} * cache.ways;
    for (std::uint32_t k = 0; k < cache.ways && wanted[k] != no_row; ++k) {
      const std::uint32_t tag = wanted[k] ^ pass.salt(cache);
      wanted[k] = no_row;
      const std::uint32_t slot = cache.victim({asked.bucket, tag, tag % cache.ways}, now, in_use);
      if (slot == no_row) continue;
      const CacheSlot old = cache.slots[slot];
      cache.slots[slot] = {cache.row_at(asked.bucket, tag),
                           SlotMark{0}.with(now, is_forward ? 1 : 0)};
      pass.moves.append({asked.cache, slot, old.mark.is_dirty() ? old.row : no_row});
      is_forward ? counts.add<Counted::fetched>(cache) : counts.add<Counted::prefetched>(cache);
      if (old.row != no_row) counts.add<Counted::evicted>(cache);
      if (old.mark.is_dirty()) counts.add<Counted::written_back>(cache);
    }
  }
};

template <class Report>
struct FindNewRows {
  CachePass pass;
  Report report;

  CUEMBED_HD void operator()(std::int64_t i, ThreadGroup /*group*/, CacheCounts& counts) const {
    const std::int32_t position = pass.missing.items[i];
    const Entry entry = pass.lookups.entry(position, report);
    if (entry.row < 0 || entry.table.cache == nullptr) return;
    const CacheView& cache = *entry.table.cache;
    const std::uint32_t slot = cache.find(static_cast<std::uint32_t>(entry.row));
    if (slot == no_row) return counts.add<Counted::bypassed>(cache);
    pass.ids[position] = cache.cached_rows[slot];
  }
};

}  // namespace cuembed::detail

// The scratch of the passes that take a batch's ids through the maps of its dynamic tables.
//
//   CheckBags      marks the batch as bad if its offsets or bag ids are; see find.hpp
//   FindIds        gives each known id its row, notes its use, and marks the new ids that are due
//   AdmitIds       numbers the distinct new ids, evicts for them, and starts their rows; see
//                  admit.hpp. It ends at once if there are none.
//
// New ids take their rows in the order in which the batch first names them. No outcome depends on
// the order of the threads, so both back ends give each id the same row.
#pragma once

#include "cuembed/detail/engine/programs.hpp"
#include "cuembed/detail/tables/lookups.hpp"

namespace cuembed::detail {

enum class IdUse : std::uint8_t {
  find,     // changes nothing
  require,  // the same, but an unknown id is an error
  train,
  assign,  // admits every new id at once, or none
};

/// In place of a row, for an id that is about to get one.
inline constexpr std::int64_t wanted_row = -3;

/// The entries of one feature, among those of a batch in bag order.
struct FeatureSpan {
  int feature = 0;
  /// The index of its table, or -1 if these entries are not looked up.
  int table = -1;
  std::int32_t end = 0;
};

/// A batch in bag order, or a lone table's in any order. Passes number its entries in that order.
struct OrderedIds {
  TableLookups lookups;

  CUEMBED_HD std::int32_t size() const { return lookups.all.nnz; }
  CUEMBED_HD std::int32_t start_of(int feature) const {
    if (lookups.all.layout == Layout::coo) return feature == 0 ? 0 : size();
    return lookups.all.begin_of(std::int64_t{feature} * lookups.batch);
  }

  CUEMBED_HD FeatureSpan span_of(std::int64_t entry) const {
    const TablesView& tables = lookups.tables;
    if (entry < start_of(0)) return {0, -1, start_of(0)};
    if (entry >= start_of(tables.feature_count)) return {0, -1, size()};
    const int feature =
        last_where(tables.feature_count, [&](int f) { return start_of(f) <= entry; });
    return {feature, tables.is_set() ? tables.features[feature].table : 0, start_of(feature + 1)};
  }

  /// In bag order, the entries that bad bag ids have left out have none.
  CUEMBED_HD bool has_position(std::int64_t entry) const {
    return lookups.all.order == nullptr || entry < start_of(lookups.tables.feature_count);
  }
  CUEMBED_HD std::int64_t position_of(std::int64_t entry) const {
    return lookups.all.order != nullptr ? lookups.all.order[entry] : entry;
  }
  CUEMBED_HD std::uint64_t id_of(std::int64_t entry) const {
    return static_cast<std::uint64_t>(lookups.all.indices[position_of(entry)]);
  }
  CUEMBED_HD const DynamicView* dynamic(int table) const {
    return lookups.tables.is_set() ? lookups.tables.tables[table].dynamic
                                   : lookups.tables.lone_table.dynamic;
  }
};

struct PassFlags {
  std::uint32_t is_bad;
  std::uint32_t has_wanted;
  /// Some table has no room, so none admits an id.
  std::uint32_t is_full;
  /// The last round of a loop for which some table has asked.
  std::uint32_t round;
  std::uint32_t sample_words;
};

/// For finding the first entry of each distinct id; see distinct.hpp.
struct DistinctScratch {
  std::uint32_t* cells = nullptr;
  std::uint32_t cell_count = 0;
  std::uint32_t* cell_of = nullptr;
  BitRanks firsts;

  DistinctScratch() = default;

  template <class Memory>
  DistinctScratch(Memory& memory, std::int64_t entries)
      : cells(memory.template take<std::uint32_t>(2 * entries)),
        cell_count(static_cast<std::uint32_t>(2 * entries)),
        cell_of(memory.template take<std::uint32_t>(entries)),
        firsts(memory, entries / 32 + 1) {}
};

/// What one table does about the new ids of a batch.
struct AdmissionPlan {
  /// The distinct new ids, and how many of them lack a row unless one is evicted.
  std::uint32_t wanted;
  std::uint32_t lacking;
  std::uint32_t evicted;
  /// The table's counters before the call.
  std::uint32_t end;
  std::uint32_t free;

  CUEMBED_HD std::uint32_t admitted() const { return wanted - lacking + evicted; }

  /// The row of new id number `rank`, which is below `admitted`.
  CUEMBED_HD std::uint32_t row_for(std::uint32_t rank, const RowRecord* records) const {
    const std::uint32_t stacked = free + evicted;
    return rank < stacked ? records[stacked - 1 - rank].free_row : end + rank - stacked;
  }
};

/// One table's search for the rows of least worth; see evict.hpp.
struct VictimSearch {
  static constexpr int digit_bits = 8;
  static constexpr int digits = 1 << digit_bits;

  /// The sample, in words of 32 rows, and the words of the tables before this one.
  std::uint32_t words;
  std::uint32_t first_word;
  /// Of the sample's rows that may go: their number, their least worth, and the complement of the
  /// largest. The search then raises `low` to the worth of the last victim.
  std::uint64_t candidates;
  std::uint32_t low;
  std::uint32_t not_high;
  /// The victims of worth `low` or more, and the bit at which the next digit starts, or -1.
  std::uint32_t remaining;
  int shift;
};

struct EvictionScratch {
  VictimSearch* searches = nullptr;
  std::uint32_t* histograms = nullptr;
  BitRanks victims;
};

struct IdPass {
  OrderedIds batch;
  IdUse use;
  int table_count;
  /// The tables' mean width.
  std::int64_t width;
  /// For each position of the batch, its row, or `absent_row` or `bad_row`.
  OutIntegers rows = nullptr;
  /// The rest is only for a pass that admits.
  PassFlags* flags = nullptr;
  DistinctScratch distinct{};
  AdmissionPlan* plans = nullptr;
  /// For each feature, what turns a new id's rank in the batch into its rank in its table.
  std::uint32_t* rank_shifts = nullptr;
  /// The first entry of each distinct new id.
  std::uint32_t* new_entries = nullptr;
  EvictionScratch eviction{};
  bool is_quiet_when_full = false;
  /// The mark after `rows` and `flags`, which alone are needed once the pass is over.
  std::size_t lasting = 0;

  CUEMBED_HD bool admits() const { return use >= IdUse::train; }
};

template <class Memory>
IdPass take_id_pass(Memory& memory, const Tables& tables, const TableLookups& ordered, IdUse use) {
  const std::int64_t nnz = ordered.all.nnz;
  const int count = tables.table_count();
  IdPass pass{
      {ordered}, use, count, tables.total_width / count, take_keys(memory, nnz, tables.max_rows)};
  if (pass.admits()) pass.flags = memory.template take<PassFlags>(1);
  pass.lasting = memory.mark();
  if (!pass.admits()) return pass;
  pass.distinct = DistinctScratch(memory, nnz);
  pass.plans = memory.template take<AdmissionPlan>(count);
  pass.rank_shifts = memory.template take<std::uint32_t>(tables.feature_count());
  pass.new_entries = memory.template take<std::uint32_t>(nnz);
  pass.is_quiet_when_full = tables.is_quiet_when_full;
  std::int64_t words = 0;
  for (const DynamicMember& member : *tables.dynamic) {
    if (member.table->view.evicts()) words += ceil_div<std::int64_t>(member.table->capacity(), 32);
  }
  if (words > 0) {
    pass.eviction = {
        memory.template take<VictimSearch>(count),
        memory.template take<std::uint32_t>(std::int64_t{count} * VictimSearch::digits),
        BitRanks(memory, 2 * words)};
  }
  return pass;
}

}  // namespace cuembed::detail

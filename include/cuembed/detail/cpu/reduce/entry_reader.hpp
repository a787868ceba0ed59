// How a thread of the gather-reduce engine gets through its entries.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "cuembed/detail/cpu/reduce/add_group.hpp"
#include "cuembed/detail/cpu/reduce/pace.hpp"

namespace cuembed::detail::cpu {

/// Reads entries in order, up to `end` at most. They are decoded a block at a time, well ahead of
/// their use. An absent one reads `zeros`, so that the inner loops have no test.
template <class Math, class Walk, class Source, class Reducer, class Direct>
class EntryReader {
 public:
  EntryReader(const Walk& walk, const Source& source, const void* zeros, Pace pace,
              std::int64_t end)
      : walk_(walk), source_(source), absent_(Source::stand_in(zeros, 0)), pace_(pace), end_(end) {}

  /// Goes on from this entry. If that is the next one anyway, what was read ahead is kept.
  void seek(std::int64_t entry) {
    if (entry == next()) return;
    buffer_begin_ = entry;
    used_ = warmed_ = decoded_ = 0;
    is_fresh_ = true;
  }

  std::int64_t next() const { return buffer_begin_ + used_; }

  /// Reduces at most `Pace::group_entries` entries, cut as `AddGroup::ends` says.
  void reduce_group(const int* ends, int count, const PartialRows<Reducer>& rows,
                    const Direct& direct, bool starts_rows = true) {
    Math::run([&] {
      const int entries = ends[count - 1];
      decode(entries + std::max(pace_.ahead, pace_.tlb_lead));
      if (is_fresh_) prefetch_first_rows();
      if (pace_.tlb_lead > 0) warm_tlb_until(used_ + entries + pace_.tlb_lead);
      const int first = std::exchange(used_, used_ + entries);
      add_group<Math, Source, Reducer, Direct>(source_, located_ + first, tags_ + first, ends, rows,
                                               count, pace_.ahead, pace_.straddles, starts_rows,
                                               direct);
    });
  }

  /// Makes the first of `rows` the reduction of any number of entries, up to `end`.
  void reduce_until(std::int64_t end, const PartialRows<Reducer>& rows) {
    bool starts_rows = true;
    do {
      const auto entries =
          static_cast<int>(std::min<std::int64_t>(end - next(), pace_.group_entries));
      reduce_group(&entries, 1, rows, Direct{}, std::exchange(starts_rows, false));
    } while (next() < end);
  }

 private:
  using Row = typename Source::Row;
  using Tag = typename Reducer::Tag;

  /// Decodes until this many entries from the next one on are ready.
  void decode(int wanted) {
    while (decoded_ < used_ + wanted) decode_block();
  }

  void decode_block() {
    if (decoded_ + tuning::decode_entries > tuning::buffered_entries) {
      std::copy(located_ + used_, located_ + decoded_, located_);
      std::copy(tags_ + used_, tags_ + decoded_, tags_);
      buffer_begin_ += used_;
      warmed_ -= used_;
      decoded_ -= std::exchange(used_, 0);
    }
    const std::int64_t first = buffer_begin_ + decoded_;
    if (first >= end_) {
      // Entries past the end are only ever prefetched.
      std::fill_n(located_ + decoded_, tuning::burst, absent_);
      decoded_ += tuning::burst;
      return;
    }
    const auto count =
        static_cast<int>(std::min<std::int64_t>(end_ - first, tuning::decode_entries));
    walk_.template decode<Math>(
        source_, first,
        DecodeBuffer<Source, Reducer>{located_ + decoded_, tags_ + decoded_, count, absent_});
    decoded_ += count;
  }

  /// The first rows have no earlier entry to prefetch them.
  void prefetch_first_rows() {
    const std::int64_t bytes = std::min(source_.row_bytes(), tuning::row_lead_bytes);
    for (int i = 0; i < pace_.ahead; ++i) prefetch(source_.address(located_[i]), 0, bytes);
    is_fresh_ = false;
  }

  void warm_tlb_until(int wanted) {
    if (warmed_ >= wanted) return;
    const int stop = std::min(std::max(wanted, warmed_ + tuning::burst), decoded_);
    for (int i = warmed_; i < stop; ++i) prefetch_line(source_.address(located_[i]));
    warmed_ = stop;
  }

  const Walk& walk_;
  const Source& source_;
  Row absent_;
  Pace pace_;
  std::int64_t end_;
  std::int64_t buffer_begin_ = 0;
  bool is_fresh_ = true;
  int used_ = 0;
  int warmed_ = 0;
  int decoded_ = 0;
  alignas(tuning::cache_line) Row located_[tuning::buffered_entries];
  alignas(tuning::cache_line) Tag tags_[tuning::buffered_entries];
};

}  // namespace cuembed::detail::cpu

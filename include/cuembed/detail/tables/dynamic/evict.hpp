// Chooses the rows that give way to a batch's new ids, and frees them.
//
// A table looks at a sample of its rows, and takes those of least worth in it by a radix select.
// The sample is the whole of a small table. In a large one it is many times the rows that are
// needed, so the work follows the batch and not the table.
#pragma once

#include "cuembed/detail/tables/dynamic/pass.hpp"

namespace cuembed::detail {

/// The sample is made of words: runs of 32 rows. They lie `sample_step` runs apart, which is about
/// the golden section of the table, so any stretch of them is spread evenly over old rows and new.
/// Each sample goes on where the last one ended, so every row has its turn.
struct EvictionSample {
  static constexpr std::int64_t least_words = 512;
  /// A table of up to this many runs is always looked at whole.
  static constexpr std::int64_t few_runs = 2048;
  /// The sample grows until it has this many rows that may go for each one that must.
  static constexpr std::int64_t choices = 16;

  const DynamicView& table;

  CUEMBED_HD std::uint32_t runs() const {
    return static_cast<std::uint32_t>(ceil_div<std::int64_t>(table.rows.rows, 32));
  }
  CUEMBED_HD std::uint32_t clamped(std::int64_t words) const {
    if (runs() <= few_runs) return runs();
    return static_cast<std::uint32_t>(smaller<std::int64_t>(larger(words, +least_words), runs()));
  }
  CUEMBED_HD std::uint32_t run_of(std::uint64_t word) const {
    return static_cast<std::uint32_t>((table.counters->history.hand + word * table.sample_step) %
                                      runs());
  }

  /// Calls `f(bit, may_go, worth)` for each row of a word. `usage` has whole runs.
  template <class F>
  CUEMBED_HD void for_each_row(std::uint32_t word, const F& f) const {
    constexpr int at_once = 8;
    const std::uint64_t* const run = table.usage + std::int64_t{run_of(word)} * 32;
    const TableClock now = table.clock();
    const Evict rule = table.evict;
    for (int first = 0; first < 32; first += at_once) {
      const vec<std::uint64_t, at_once> words = load_elements<at_once>(run + first);
      CUEMBED_UNROLL
      for (int i = 0; i < at_once; ++i) {
        const RowUsage usage = RowUsage::from(words[i]);
        f(first + i, usage.may_go(now), usage.worth(rule, now));
      }
    }
  }
};

template <class Grid>
class Eviction {
 public:
  CUEMBED_HD Eviction(Grid& grid, const IdPass& pass)
      : grid_(grid),
        pass_(pass),
        searches_(pass.eviction.searches),
        victims_(pass.eviction.victims) {}

  /// Sets each plan's `evicted`, but frees nothing yet. It ends in a `sync`.
  CUEMBED_CALLS_EITHER_SIDE
  CUEMBED_HD void choose() {
    grid_.for_each(pass_.table_count, [&](std::int64_t t) {
      const std::int64_t lacking = pass_.plans[t].lacking;
      searches_[t].words =
          lacking > 0 ? sample(t).clamped(2 * lacking * EvictionSample::choices / 32) : 0;
    });
    grid_.sync();
    do {
      survey();
    } while (any_table([&](std::int64_t t) { return widen_or_start(t); }));
    do {
      count_digits();
    } while (any_table([&](std::int64_t t) { return choose_digit(t); }));
    mark_victims();
  }

  /// It ends in a `sync`.
  CUEMBED_CALLS_EITHER_SIDE
  CUEMBED_HD void free_victims() {
    const auto is_marked = [&](std::int64_t bit) { return victims_.has(bit); };
    grid_.for_each_where(2 * words_ * 32, is_marked, [&](std::int64_t bit) {
      const int t = table_of(bit / 64);
      const VictimSearch& search = searches_[t];
      const std::uint32_t rank =
          victims_.rank(bit) - victims_.rank(std::int64_t{search.first_word} * 64);
      if (rank >= pass_.plans[t].evicted) return;
      const std::int64_t word = (bit / 32 - 2 * std::int64_t{search.first_word}) % search.words;
      sample(t).table.vacate(sample(t).run_of(word) * 32 + bit % 32, rank);
    });
    grid_.sync();
  }

 private:
  CUEMBED_HD EvictionSample sample(std::int64_t table) const {
    return {*pass_.batch.dynamic(static_cast<int>(table))};
  }
  CUEMBED_HD int table_of(std::int64_t word) const {
    return last_where(pass_.table_count, [&](int t) { return searches_[t].first_word <= word; });
  }
  CUEMBED_HD std::uint32_t* histogram(std::int64_t table) const {
    return pass_.eviction.histograms + table * VictimSearch::digits;
  }

  /// Calls `f` for each table that evicts, and tells every thread whether any call returned true.
  CUEMBED_CALLS_EITHER_SIDE
  template <class F>
  CUEMBED_HD bool any_table(const F& f) {
    ++round_;
    grid_.for_each(pass_.table_count, [&](std::int64_t t) {
      if (searches_[t].words > 0 && f(t)) store_relaxed(pass_.flags->round, round_);
    });
    grid_.sync();
    return pass_.flags->round == round_;
  }

  /// Lays the samples out, and finds how many rows of each may go, and the range of their worths.
  CUEMBED_CALLS_EITHER_SIDE
  CUEMBED_HD void survey() {
    grid_.for_each(1, [&](std::int64_t /*only*/) {
      std::uint32_t words = 0;
      for (int t = 0; t < pass_.table_count; ++t) {
        searches_[t] = {searches_[t].words, words, 0, UINT32_MAX, UINT32_MAX, 0, -1};
        words += searches_[t].words;
      }
      pass_.flags->sample_words = words;
    });
    grid_.for_each(std::int64_t{pass_.table_count} * VictimSearch::digits,
                   [&](std::int64_t i) { pass_.eviction.histograms[i] = 0; });
    grid_.sync();
    words_ = pass_.flags->sample_words;
    grid_.for_each(words_, [&](std::int64_t word) {
      const int t = table_of(word);
      VictimSearch& search = searches_[t];
      std::uint32_t count = 0;
      std::uint32_t low = UINT32_MAX;
      std::uint32_t high = 0;
      sample(t).for_each_row(word - search.first_word,
                             [&](int /*bit*/, bool may_go, std::uint32_t worth) {
                               count += may_go ? 1 : 0;
                               low = smaller(low, may_go ? worth : UINT32_MAX);
                               high = larger(high, may_go ? worth : 0);
                             });
      add_to_total(search.candidates, count);
      if (low < load_relaxed(search.low)) atomic_min(search.low, low);
      if (~high < load_relaxed(search.not_high)) atomic_min(search.not_high, ~high);
    });
    grid_.sync();
  }

  /// Returns true if the table's sample was too small.
  CUEMBED_HD bool widen_or_start(std::int64_t t) const {
    VictimSearch& search = searches_[t];
    AdmissionPlan& plan = pass_.plans[t];
    const bool has_choice =
        search.candidates >= std::uint64_t{plan.lacking} * EvictionSample::choices;
    if (!has_choice && search.words < sample(t).runs()) {
      search.words = sample(t).clamped(std::int64_t{search.words} * 4);
      return true;
    }
    plan.evicted = search.remaining =
        static_cast<std::uint32_t>(smaller<std::uint64_t>(plan.lacking, search.candidates));
    if (plan.evicted > 0) {
      search.shift = larger(bit_width(~search.not_high - search.low) - VictimSearch::digit_bits, 0);
    }
    return false;
  }

  CUEMBED_CALLS_EITHER_SIDE
  CUEMBED_HD void count_digits() {
    grid_.tally(words_, [&](std::int64_t word, const auto& add) {
      const int t = table_of(word);
      const VictimSearch search = searches_[t];
      if (search.shift < 0) return;
      std::uint32_t* const counts = histogram(t);
      sample(t).for_each_row(word - search.first_word,
                             [&](int /*bit*/, bool may_go, std::uint32_t worth) {
                               const std::uint32_t digit = (worth - search.low) >> search.shift;
                               if (may_go && worth >= search.low && digit < VictimSearch::digits)
                                 add(counts[digit]);
                             });
    });
    grid_.sync();
  }

  /// Finds the digit of the last victim's worth. Returns true if more digits follow.
  CUEMBED_HD bool choose_digit(std::int64_t t) const {
    VictimSearch& search = searches_[t];
    if (search.shift < 0) return false;
    std::uint32_t* const counts = histogram(t);
    std::uint32_t digit = 0;
    std::uint32_t before = 0;
    std::uint32_t sum = 0;
    for (int d = 0; d < VictimSearch::digits; ++d) {
      sum += counts[d];
      if (sum < search.remaining) digit = d + 1, before = sum;
    }
    for (int d = 0; d < VictimSearch::digits; ++d) counts[d] = 0;
    search.low += digit << search.shift;
    search.remaining -= before;
    search.shift = search.shift == 0 ? -1 : larger(search.shift - VictimSearch::digit_bits, 0);
    return search.shift >= 0;
  }

  /// A table's bits are those of the rows below its last victim's worth, and then those of the rows
  /// that equal it. So its victims are the first of its set bits.
  CUEMBED_CALLS_EITHER_SIDE
  CUEMBED_HD void mark_victims() {
    grid_.for_each(words_, [&](std::int64_t word) {
      const int t = table_of(word);
      const VictimSearch search = searches_[t];
      std::uint32_t below = 0;
      std::uint32_t equal = 0;
      sample(t).for_each_row(
          word - search.first_word, [&](int bit, bool may_go, std::uint32_t worth) {
            below |= static_cast<std::uint32_t>(may_go && worth < search.low) << bit;
            equal |= static_cast<std::uint32_t>(may_go && worth == search.low) << bit;
          });
      victims_.words[search.first_word + word] = below;
      victims_.words[search.first_word + word + search.words] = equal;
    });
    grid_.sync();
    victims_.scan(grid_, 2 * words_);
  }

  Grid& grid_;
  const IdPass& pass_;
  VictimSearch* searches_;
  BitRanks victims_;
  std::int64_t words_ = 0;
  std::uint32_t round_ = 1;
};

}  // namespace cuembed::detail

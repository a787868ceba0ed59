// Bags and runs as the gather-reduce engine walks them.
//
// A walk has `steps()` steps of work, and `cut(step, guess)` is its position after that many,
// given a guess at the segment. `end_of` says where a segment ends. `list_ends` does so for as many
// as fit in a group, counting from the group's first entry. `decode` fills in the rows and tags of
// consecutive entries. `segment_number` gives the number under which a finished segment goes to the
// sink.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "cuembed/detail/cpu/runtime/context.hpp"
#include "cuembed/detail/cpu/simd/prefetch.hpp"
#include "cuembed/detail/cpu/simd/simd.hpp"
#include "cuembed/detail/engine/transposed.hpp"

namespace cuembed::detail::cpu {

/// A position in a walk: the next entry, the first unfinished segment, and where that one began.
struct Cut {
  std::int64_t entry;
  std::int64_t segment;
  std::int64_t segment_begin;

  bool splits_segment() const { return entry != segment_begin; }
};

/// A reducer's tag is the entry's weight. The maximum takes no weights, and tags by position
/// instead.
template <class Reducer>
inline constexpr bool is_tagged_by_weight =
    std::is_same_v<typename Reducer::Tag, typename Reducer::Weight>;

/// Room for the rows and tags of consecutive entries, at most `tuning::decode_entries` of them.
template <class Source, class Reducer>
struct DecodeBuffer {
  typename Source::Row* rows;
  typename Reducer::Tag* tags;
  int count;
  /// The row of an absent entry.
  typename Source::Row nothing;

  void leave_out(int i) const {
    rows[i] = nothing;
    tags[i] = Reducer::absent();
  }
};

/// Prefetches the block of entries after the one at `first`. Some processors are slow to notice
/// such a stream.
template <class T>
void prefetch_next_block(const T* first) {
  prefetch(first, tuning::decode_entries * sizeof(T), tuning::decode_entries * sizeof(T));
}

/// Converts the weights from `first` on, or those at the positions that `order` lists from there,
/// with the processor's own instructions. Without weights it writes ones.
template <class Math, class Weight>
void read_weights(InFloats weights, const std::int32_t* order, std::int64_t first, int count,
                  Weight* converted) {
  Math::run([=] {
    if (!weights) return static_cast<void>(std::fill_n(converted, count, Weight{1}));
    with_dtype(weights.dtype, [=](auto type) {
      const auto* given = static_cast<const typename decltype(type)::type*>(weights.data);
      int i = 0;
      if (order == nullptr) {
        prefetch_next_block(given + first);
        for (; i + 8 <= count; i += 8) {
          store(converted + i, Math::template cast<Weight>(load<8>(given + first + i)));
        }
      }
      for (; i < count; ++i) {
        const std::int64_t position = order != nullptr ? order[first + i] : first + i;
        converted[i] = Math::template cast<Weight>(load<1>(given + position))[0];
      }
    });
  });
}

/// As `last_where`, but it searches outwards from a guess, and so reads little if that is close.
template <class Predicate>
std::int64_t last_where_near(std::int64_t guess, std::int64_t count, const Predicate& holds) {
  std::int64_t low = std::clamp<std::int64_t>(guess, 0, count - 1);
  std::int64_t high = low + 1;
  for (std::int64_t jump = 1; low > 0 && !holds(low); jump *= 2) {
    high = low;
    low = std::max<std::int64_t>(low - jump, 0);
  }
  for (std::int64_t jump = 1; high < count && holds(high); jump *= 2) {
    low = high;
    high = std::min(high + jump, count);
  }
  return low + last_where(high - low, [&](std::int64_t i) { return holds(low + i); });
}

/// Lists the ends that `end_of(i, previous)` gives for i below `most`, as distances from `base`,
/// until one is further than `entries`. Returns how many it listed.
template <class EndOf>
int list_near_ends(int most, std::int64_t base, int entries, int* ends, const EndOf& end_of) {
  std::int64_t previous = base;
  int count = 0;
  for (; count < most; ++count) {
    const std::int64_t end = end_of(count, previous);
    // Offsets have been checked, but another thread may have changed one since.
    if (end < previous || end > base + entries) break;
    ends[count] = static_cast<int>(end - base);
    previous = end;
  }
  return count;
}

/// Fixed or CSR bags. Finishing a bag is a step too, so that empty bags are shared out as well.
struct BagWalk {
  Lookups lookups;

  std::int64_t begin_of(std::int64_t bag) const { return lookups.begin_of(bag); }
  std::int64_t end_of(std::int64_t bag, std::int64_t /*entry*/) const { return begin_of(bag + 1); }
  std::int64_t steps() const { return steps_before(lookups.batch); }

  int list_ends(std::int64_t first, int most, std::int64_t base, int entries, int* ends) const {
    if (lookups.layout == Layout::fixed || first + most > lookups.last_stored_offset()) {
      return list_near_ends(most, base, entries, ends,
                            [&](int i, std::int64_t entry) { return end_of(first + i, entry); });
    }
    return with_integers(lookups.offsets_or_ids, [&](const auto* offsets) {
      return list_near_ends(most, base, entries, ends,
                            [&](int i, std::int64_t /*entry*/) { return offsets[first + i + 1]; });
    });
  }

  Cut cut(std::int64_t step, std::int64_t guess) const {
    const auto is_reached = [&](std::int64_t bag) { return steps_before(bag) <= step; };
    const std::int64_t bag =
        lookups.layout == Layout::fixed
            ? step / (std::int64_t{lookups.hotness} + 1)
            : last_where_near(guess, std::int64_t{lookups.batch} + 1, is_reached);
    return {begin_of(0) + step - bag, bag, begin_of(bag)};
  }

  template <class Math, class Source, class Reducer>
  void decode(const Source& source, std::int64_t first,
              const DecodeBuffer<Source, Reducer> to) const {
    if constexpr (is_tagged_by_weight<Reducer>) {
      read_weights<Math>(lookups.weights, lookups.order, first, to.count, to.tags);
    } else {
      for (int i = 0; i < to.count; ++i)
        to.tags[i] = Reducer::tag(1, position_of(lookups, first + i));
    }
    int absent[tuning::decode_entries];
    const int absent_count = locate(lookups, source, first, to.count, to.rows, absent);
    for (int i = 0; i < absent_count; ++i) to.leave_out(absent[i]);
  }

  static std::uint32_t segment_number(std::int64_t bag, std::int64_t /*end*/) {
    return static_cast<std::uint32_t>(bag);
  }

 private:
  static std::int32_t position_of(const Lookups& bags, std::int64_t entry) {
    return bags.order != nullptr ? bags.order[entry] : static_cast<std::int32_t>(entry);
  }

  /// Finds the rows of the entries that are present, lists the others, and returns their count.
  /// Indices have been checked, but another thread may have changed one since. It takes copies,
  /// which its stores cannot alias, and is compiled once for all reducers and instruction sets.
  template <class Source>
  CUEMBED_CPU_KERNEL static int locate(const Lookups bags, const Source source, std::int64_t first,
                                       int count, typename Source::Row* rows, int* absent) {
    int absent_count = 0;
    with_integers(bags.indices, [&](const auto* indices) {
      int i = 0;
      if (bags.order == nullptr) prefetch_next_block(indices + first);
      if (bags.order == nullptr && !bags.has_padding) {
        CUEMBED_CPU_UNROLL
        for (; i < count; ++i) {
          const std::int64_t index = indices[first + i];
          if (!bags.in_table(index)) break;
          rows[i] = source.locate(index, static_cast<std::int32_t>(first + i));
        }
      }
      // This loop has no branch, since padding may lie anywhere.
      const std::int64_t padding = bags.has_padding ? bags.padding : -1;
      for (; i < count; ++i) {
        const std::int32_t position = position_of(bags, first + i);
        const std::int64_t index = indices[position];
        const int is_present = int{bags.in_table(index)} & int{index != padding};
        rows[i] = source.locate(index & -std::int64_t{is_present}, position);
        absent[absent_count] = i;
        absent_count += 1 - is_present;
      }
    });
    return absent_count;
  }

  std::int64_t steps_before(std::int64_t bag) const { return begin_of(bag) - begin_of(0) + bag; }
};

/// The runs of a transpose, none of which is empty.
struct RunWalk {
  RunSegments segments;

  std::int64_t steps() const { return segments.entries(); }

  Cut cut(std::int64_t step, std::int64_t /*guess*/) const {
    const TransposedView& transposed = segments.transposed;
    const std::int64_t entry = segments.table.first_entry + step;
    if (step == steps()) return {entry, segments.distinct_rows(), entry};
    // Most runs are short, and a search of all the entries would miss the cache at every step.
    const std::int64_t run = transposed.run_of(static_cast<std::int32_t>(entry));
    const auto reaches = [&](std::int64_t back) {
      return transposed.run_of(static_cast<std::int32_t>(entry - back)) == run;
    };
    const std::int64_t most = entry >= 32 && !reaches(32) ? 32 : entry + 1;
    return {entry, run - segments.table.first_run, entry - last_where(most, reaches)};
  }

  std::int64_t end_of(std::int64_t /*run*/, std::int64_t entry) const {
    std::uint32_t ends = segments.transposed.words[entry >> 5].ends >> (entry & 31);
    while (ends == 0) {
      entry = (entry | 31) + 1;
      ends = segments.transposed.words[entry >> 5].ends;
    }
    return entry + count_bits(ends ^ (ends - 1));
  }

  int list_ends(std::int64_t first, int most, std::int64_t base, int entries, int* ends) const {
    return list_near_ends(most, base, entries, ends,
                          [&](int i, std::int64_t entry) { return end_of(first + i, entry); });
  }

  template <class Math, class Source, class Reducer>
  void decode(const Source source, std::int64_t first,
              const DecodeBuffer<Source, Reducer> to) const {
    static_assert(is_tagged_by_weight<Reducer>, "runs are only ever summed");
    const TransposedView transposed = segments.transposed;  // Stores cannot alias a local copy.
    const std::uint32_t* bags = transposed.bags + first;
    prefetch_next_block(bags);
    prefetch_next_block(transposed.rows + first);
    for (int i = 0; i < to.count; ++i) {
      to.rows[i] = source.locate(
          bags[i], transposed.positions != nullptr ? transposed.positions[first + i] : 0);
    }
    read_weights<Math>({transposed.weights.data, transposed.weights.dtype}, nullptr, first,
                       to.count, to.tags);
    if (transposed.factor != nullptr) {
      const auto factor = static_cast<typename Reducer::Weight>(*transposed.factor);
      for (int i = 0; i < to.count; ++i) to.tags[i] *= factor;
    }
    if (transposed.totals == nullptr) return;
    for (int i = 0; i < to.count; ++i) {
      if (transposed.passes_gradient(bags[i])) {
        to.tags[i] /= static_cast<typename Reducer::Weight>(transposed.totals[bags[i]]);
      } else {
        to.leave_out(i);
      }
    }
  }

  std::uint32_t segment_number(std::int64_t run, std::int64_t end) const {
    if (segments.numbers_by_entry) return static_cast<std::uint32_t>(end - 1);
    const std::uint32_t row = segments.transposed.rows[end - 1] - segments.table.first_row;
    if (!segments.compressed) return row;
    segments.grad.rows.set(run, row);
    return static_cast<std::uint32_t>(run);
  }
};

}  // namespace cuembed::detail::cpu

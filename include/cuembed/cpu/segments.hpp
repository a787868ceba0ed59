// Bags and runs as the gather-reduce engine walks them.
//
// A walk is `steps()` of work, and `cut(step)` is the place after that many. `end_of` says where
// the segment that has reached an entry ends, `decode` hands `put` the rows and tags of entries,
// and `claim` gives the number under which a finished segment goes to the sink.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuembed/core/transposed.hpp"
#include "cuembed/cpu/context.hpp"

namespace cuembed::detail::cpu {

/// A place in a walk: the next entry, the first unfinished segment, and where that one began.
struct Cut {
  std::int64_t entry;
  std::int64_t segment;
  std::int64_t segment_begin;

  bool splits_segment() const { return entry != segment_begin; }
};

template <class Source, class Reducer>
struct Entry {
  typename Source::Row row;
  typename Reducer::Tag tag;

  static Entry absent() { return {Source::absent(), Reducer::absent()}; }
};

/// `Lookups::weight`, with the processor's own conversion.
template <class Math, class Weight>
Weight weight_at(InFloats weights, std::int32_t position) {
  if (!weights) return 1;
  return with_dtype(weights.dtype, [&](auto type) {
    const auto* values = static_cast<const typename decltype(type)::type*>(weights.data);
    return Math::template cast<Weight>(load<1>(values + position))[0];
  });
}

/// Fixed or CSR bags. Finishing a bag is a step too, so that empty bags are shared out as well.
struct BagWalk {
  Lookups lookups;

  std::int64_t begin_of(std::int64_t bag) const { return lookups.begin_of(bag); }
  std::int64_t end_of(std::int64_t bag, std::int64_t /*entry*/) const { return begin_of(bag + 1); }
  std::int64_t steps() const { return steps_before(lookups.batch); }

  Cut cut(std::int64_t step) const {
    const std::int64_t bag = last_where(std::int64_t{lookups.batch} + 1,
                                        [&](std::int64_t i) { return steps_before(i) <= step; });
    return {begin_of(0) + step - bag, bag, begin_of(bag)};
  }

  template <class Math, class Reducer, class Source, class Put>
  void decode(const Source& source, std::int64_t first, int count, const Put& put) const {
    using Decoded = Entry<Source, Reducer>;
    const Lookups local = lookups;  // which the stores below cannot alias
    const auto decode_all = [&](const auto& position_of, const auto& weight_of) {
      with_integers(local.indices, [&](const auto* indices) {
        for (int i = 0; i < count; ++i) {
          const std::int32_t position = position_of(static_cast<std::int32_t>(first + i));
          const std::int64_t index = indices[position];
          put(i, local.is_present(index) ? Decoded{source.locate(index, position),
                                                   Reducer::tag(weight_of(position), position)}
                                         : Decoded::absent());
        }
      });
    };
    using Weight = typename Reducer::Weight;
    if (local.order == nullptr && !local.weights) {
      return decode_all([](std::int32_t i) { return i; }, [](std::int32_t) { return Weight{1}; });
    }
    decode_all(
        [&](std::int32_t i) { return local.order != nullptr ? local.order[i] : i; },
        [&](std::int32_t position) { return weight_at<Math, Weight>(local.weights, position); });
  }

  static std::uint32_t claim(std::int64_t bag, std::int64_t /*first_entry*/) {
    return static_cast<std::uint32_t>(bag);
  }

 private:
  std::int64_t steps_before(std::int64_t bag) const { return begin_of(bag) - begin_of(0) + bag; }
};

/// The runs of a transpose, none of which is empty.
struct RunWalk {
  RunSegments segments;

  std::int64_t steps() const { return segments.entries(); }

  Cut cut(std::int64_t step) const {
    const Runs& runs = segments.runs;
    const std::int64_t entry = segments.table.first_entry + step;
    if (step == steps()) return {entry, segments.distinct_rows(), entry};
    // Most runs are short, and a search of all the entries would miss the cache at every step.
    const std::uint32_t row = runs.rows[entry];
    std::int64_t first = std::max<std::int64_t>(entry - 32, 0);
    if (runs.rows[first] == row) first = 0;
    const std::uint32_t* begin = std::lower_bound(runs.rows + first, runs.rows + entry, row);
    const std::int64_t run = runs.run_of(static_cast<std::int32_t>(entry));
    return {entry, run - segments.table.first_run, begin - runs.rows};
  }

  std::int64_t end_of(std::int64_t /*run*/, std::int64_t entry) const {
    std::uint32_t ends = segments.runs.words[entry >> 5].ends >> (entry & 31);
    while (ends == 0) {
      entry = (entry | 31) + 1;
      ends = segments.runs.words[entry >> 5].ends;
    }
    return entry + count_bits(ends ^ (ends - 1));
  }

  template <class Math, class Reducer, class Source, class Put>
  void decode(const Source& source, std::int64_t first, int count, const Put& put) const {
    const Runs runs = segments.runs;  // which the stores below cannot alias
    if (!runs.weights && runs.totals == nullptr && runs.positions == nullptr) {
      for (int i = 0; i < count; ++i) {
        put(i, {source.locate(runs.bags[first + i], 0), Reducer::tag(1, 0)});
      }
      return;
    }
    for (int i = 0; i < count; ++i) {
      const auto entry = static_cast<std::int32_t>(first + i);
      const std::uint32_t bag = runs.bags[entry];
      const std::int32_t position = runs.positions != nullptr ? runs.positions[entry] : 0;
      if (runs.passes_gradient(bag)) {
        put(i, {source.locate(bag, position),
                Reducer::tag(runs.weight<typename Reducer::Weight>(entry, bag), position)});
      } else {
        put(i, Entry<Source, Reducer>::absent());
      }
    }
  }

  std::uint32_t claim(std::int64_t run, std::int64_t first_entry) const {
    const std::uint32_t row = segments.runs.rows[first_entry] - segments.table.first_row;
    if (!segments.compressed) return row;
    segments.grad.rows.set(run, row);
    return static_cast<std::uint32_t>(run);
  }
};

}  // namespace cuembed::detail::cpu

// Several gather-reduces of one kind, such as a set's features, as one piece of work.
//
// `parts(p)` makes part p where the work runs, since its size may be known only there. `done()` is
// called once, when all have been made.
#pragma once

#include "cuembed/detail/tables/set/layout.hpp"

namespace cuembed::detail {

/// A source of width 0 leaves the part out.
template <class Segments, class Source, class Sink>
struct Part {
  Segments segments;
  Source source;
  Sink sink;
};

/// What the host knows of all the parts.
struct PartsShape {
  int count;
  std::int64_t total_width;
  std::int64_t max_width;
  int element_bytes;
  /// The entries and, for bags, their ends.
  std::int64_t items;
  /// Only this may differ from when the scratch was sized.
  int access_width;
  bool is_quantized = false;
};

inline PartsShape feature_parts(const SetFacts& set, std::int64_t items) {
  const std::int64_t widths = set.output_width * (set.has(Mode::concat) ? set.feature_count() : 1);
  return {set.feature_count(), widths,          set.max_width, size_of(set.dtype()), items,
          set.access_width,    set.is_quantized};
}

inline PartsShape table_parts(const SetFacts& set, InMatrix gradient, std::int64_t entries) {
  return {set.table_count(), set.total_width,
          set.max_width,     size_of(gradient.dtype),
          entries,           std::min(set.access_width, access_width(gradient))};
}

}  // namespace cuembed::detail

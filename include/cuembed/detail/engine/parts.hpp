// Several gather-reduces of one kind as one piece of work. Each is called a part: a feature of a
// table set in forward, or one of its tables in backward.
//
// The engine is given a function object. `parts(p)` makes part p on the device that runs it, since
// its size may be known only there. `parts.done(p)` is called once for each, after all have been
// made.
#pragma once

#include <cstdint>

namespace cuembed::detail {

/// A source of width 0 leaves the part out.
template <class Segments, class Source, class Sink>
struct Part {
  Segments segments;
  Source source;
  Sink sink;
  /// The most columns that one load from this part's table is aligned for.
  int access_width = 16;
};

struct PartSize {
  std::int64_t items;
  std::int64_t width;
};

/// What the host knows of all the parts, from which it plans the launches and sizes their scratch.
struct PartsShape {
  int count;
  std::int64_t total_width;
  std::int64_t max_width;
  int element_bytes;
  /// The entries of all the parts and, in forward, one more item for the end of each bag.
  std::int64_t items;
  /// The `access_width` of every part, joined by OR. They are powers of two.
  unsigned access_widths = 16;
  /// The access width of what the parts share, such as the output. Only this may differ from when
  /// the scratch was sized.
  int access_limit = 16;
  bool is_quantized = false;
  /// If the host knows each part's size, each is planned, and so summed, as it would be alone.
  const PartSize* sizes = nullptr;

  PartsShape alone(int part) const {
    return {1, sizes[part].width, sizes[part].width, element_bytes, sizes[part].items};
  }
};

}  // namespace cuembed::detail

// Where an optimizer's state lies. This is the only description of that layout.
//
// The tables that share an optimizer share one buffer of floats. It holds the rule's arrays one
// after another: first those with a number for each element, called planes, and then the one with
// a number for each row, if the rule has one. Within an array, the tables follow each other.
#pragma once

#include <cstdint>

#include "cuembed/detail/base/lookups.hpp"

namespace cuembed::detail {

/// Which arrays a rule keeps.
struct StateShape {
  int planes = 0;
  bool has_row_state = false;

  int arrays() const { return planes + (has_row_state ? 1 : 0); }
  bool operator==(StateShape other) const {
    return planes == other.planes && has_row_state == other.has_row_state;
  }
};

/// The room that some tables take in a plane, and in an array with a number for each row.
struct StateSize {
  std::int64_t elements = 0;
  std::int64_t rows = 0;

  /// A table's share of a plane is rounded up to 16 bytes, which keeps the next one aligned.
  StateSize plus(InMatrix table) const {
    const auto count = static_cast<std::uint64_t>(table.rows) * table.width;
    return {elements + static_cast<std::int64_t>(round_up<std::uint64_t>(count, 4)),
            rows + table.rows};
  }
};

/// One table's state.
struct StateView {
  float* planes = nullptr;
  std::int64_t plane_floats = 0;
  float* rows = nullptr;
  /// From one row of a plane to the next.
  std::int64_t row_floats = 0;

  CUEMBED_HD float* plane(int number) const { return planes + number * plane_floats; }
};

struct StateLayout {
  StateShape shape;
  /// Of all the tables in the buffer.
  StateSize size;

  std::int64_t floats() const {
    return shape.planes * size.elements + (shape.has_row_state ? size.rows : 0);
  }

  /// Where array number `array` starts for the table that follows those of size `before`.
  CUEMBED_HD std::int64_t offset(int array, StateSize before) const {
    return array * size.elements + (array < shape.planes ? before.elements : before.rows);
  }

  CUEMBED_HD StateView view(float* buffer, std::int64_t width, StateSize before = {}) const {
    return {shape.planes > 0 ? buffer + offset(0, before) : nullptr, size.elements,
            shape.has_row_state ? buffer + offset(shape.planes, before) : nullptr, width};
  }
};

/// The layout of a buffer that holds one table's state.
inline StateLayout state_layout(StateShape shape, InMatrix table) {
  return {shape, StateSize{}.plus(table)};
}

inline void check_state(Operation operation, const char* name, const float* state,
                        std::int64_t floats) {
  require(floats == 0 || (state != nullptr && reinterpret_cast<std::uintptr_t>(state) % 16 == 0),
          operation, name, " is null or not aligned to 16 bytes");
}

}  // namespace cuembed::detail

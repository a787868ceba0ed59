// Checks of shapes and addresses, made before anything runs.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "cuembed/detail/base/lookups.hpp"

namespace cuembed::detail {

/// The memory of an argument, for overlap checks: `rows` ranges of `bytes`, whose starts are
/// `pitch` apart.
struct Region {
  const char* name;
  std::intptr_t first;
  std::int64_t rows;
  std::int64_t bytes;
  std::int64_t pitch;

  std::intptr_t end() const { return first + (rows - 1) * pitch + bytes; }
};

inline Region region(const char* name, const void* data, std::int64_t bytes) {
  return {name, reinterpret_cast<std::intptr_t>(data), data != nullptr ? 1 : 0, bytes, bytes};
}

inline Region region(const char* name, Buffer buffer) {
  return region(name, buffer.data, static_cast<std::int64_t>(buffer.bytes));
}

template <class Void>
Region region(const char* name, UntypedIntegers<Void> array, std::int64_t count) {
  return region(name, array.data, count * (array.is_64_bit ? 8 : 4));
}

template <class Void>
Region region(const char* name, UntypedFloats<Void> array, std::int64_t count) {
  return region(name, array.data, count * size_of(array.dtype));
}

inline Region region_of_rows(const char* name, const void* data, std::int64_t rows,
                             std::int64_t bytes, std::int64_t pitch) {
  auto first = reinterpret_cast<std::intptr_t>(data);
  if (pitch < 0) first += (rows - 1) * pitch;
  return {name, first, rows, bytes, pitch < 0 ? -pitch : pitch};
}

inline Region region(const char* name, InMatrix m) {
  const int size = size_of(m.dtype);
  return region_of_rows(name, m.data, m.rows, m.width * size, m.stride * size);
}

inline bool overlap(Region a, Region b) {
  if (a.rows == 0 || a.bytes == 0 || b.rows == 0 || b.bytes == 0) return false;
  if (a.first > b.first) std::swap(a, b);
  if (a.end() <= b.first) return false;
  if (a.pitch == 0 || (a.pitch != b.pitch && b.rows > 1)) return true;
  // Different columns of one wider array interleave without touching.
  const std::int64_t shift = (b.first - a.first) % a.pitch;
  return shift < a.bytes || shift + b.bytes > a.pitch;
}

inline void check_apart(Operation operation, const Region& output, const Region& other) {
  require(!overlap(output, other), operation, output.name, " overlaps ", other.name, " in memory");
}

inline void check_apart(Operation operation, const Region& output, const Lookups& lookups) {
  check_apart(operation, output, region("indices", lookups.indices, lookups.nnz));
  check_apart(operation, output, region("weights", lookups.weights, lookups.nnz));
  if (lookups.layout == Layout::csr) {
    check_apart(operation, output,
                region("offsets", lookups.offsets_or_ids, lookups.last_stored_offset() + 1));
  } else if (lookups.layout == Layout::coo) {
    check_apart(operation, output, region("bag_ids", lookups.offsets_or_ids, lookups.nnz));
  }
}

inline void check_all_apart(Operation operation, std::vector<Region> outputs) {
  std::sort(outputs.begin(), outputs.end(),
            [](const Region& a, const Region& b) { return a.first < b.first; });
  for (auto a = outputs.begin(); a != outputs.end(); ++a) {
    for (auto b = a + 1; b != outputs.end() && b->first < a->end(); ++b) {
      check_apart(operation, *a, *b);
    }
  }
}

inline void check_extents(Operation operation, const char* name, InMatrix m) {
  check_dtype(operation, name, m.dtype);
  require(m.rows >= 0, operation, name, " has ", m.rows, " rows");
  require(m.width >= 1 && m.width <= 1 << 30, operation, name, " has width ", m.width,
          ", expected 1 to 2^30");
  require(m.data != nullptr || m.rows == 0, operation, name, " is null");
}

/// The CPU reads a table's numbers as bytes, so there a table may be unaligned, as one in a mapped
/// file can be.
inline void check_table(Operation operation, const char* name, InMatrix m, bool on_gpu) {
  check_extents(operation, name, m);
  require(!on_gpu || reinterpret_cast<std::uintptr_t>(m.data) % size_of(m.dtype) == 0, operation,
          name, " is not aligned to its ", size_of(m.dtype), "-byte elements");
}

inline void check_input(Operation operation, const char* name, InMatrix m) {
  check_table(operation, name, m, true);
}

inline void check_shape(Operation operation, const char* name, InMatrix m, std::int64_t rows,
                        std::int64_t width) {
  require(m.rows == rows && m.width == width, operation, name, " is ", m.rows, " x ", m.width,
          ", expected ", rows, " x ", width);
  check_input(operation, name, m);
}

inline void check_rows_apart(Operation operation, const char* name, std::int64_t rows,
                             std::int64_t width, std::int64_t stride) {
  require(rows <= 1 || stride >= width || -stride >= width, operation, "the rows of ", name,
          " overlap: its stride is ", stride, " and its width ", width);
}

inline void check_output(Operation operation, const char* name, OutMatrix m, std::int64_t rows,
                         std::int64_t width) {
  check_shape(operation, name, m, rows, width);
  check_rows_apart(operation, name, rows, width, m.stride);
}

}  // namespace cuembed::detail

// A gradient of `Mode::concat` whose rows lie in several arrays, one after another by position.
//
// Joining the arrays would take as long as the update that reads them. So they are read as one
// matrix that spans them all, with a row at every aligned address, as a cache's combined view does.
// Only the transpose changes: each entry gets the number of its row in that matrix.
#pragma once

#include <algorithm>
#include <numeric>
#include <optional>
#include <vector>

#include "cuembed/detail/base/arena.hpp"

namespace cuembed::detail {

struct ScatteredRows {
  struct Piece {
    std::int32_t first_position;
    /// In `spanning`, where the piece's later rows follow at intervals of `step`.
    std::int32_t first_row;
  };

  struct Storage {
    Piece* pieces;
    std::uint32_t* bags;
  };

  /// Its `rows` is the count of the real ones.
  InMatrix spanning;
  std::int32_t step = 1;
  std::vector<Piece> pieces;

  /// Empty if the arrays are unlike, have gaps, are poorly aligned, or lie too far apart.
  static std::optional<ScatteredRows> of(std::vector<InMatrix> arrays) {
    const auto is_empty = [](const InMatrix& array) { return array.rows == 0; };
    arrays.erase(std::remove_if(arrays.begin(), arrays.end(), is_empty), arrays.end());
    if (arrays.empty()) return {};
    const auto address = [](const InMatrix& array) {
      return reinterpret_cast<std::uintptr_t>(array.data);
    };
    const InMatrix lowest = *std::min_element(
        arrays.begin(), arrays.end(),
        [&](const InMatrix& a, const InMatrix& b) { return address(a) < address(b); });
    const std::uintptr_t element_bytes = size_of(lowest.dtype);
    const std::uintptr_t row_bytes = lowest.width * element_bytes;
    std::uintptr_t pitch = row_bytes;
    for (const InMatrix& array : arrays) {
      const bool is_dense = array.rows == 1 || array.stride == array.width;
      if (array.dtype != lowest.dtype || array.width != lowest.width || !is_dense) return {};
      pitch = std::gcd(pitch, address(array) - address(lowest));
    }
    // Narrower loads would also change the order of the sums.
    if (widest_access(pitch | address(lowest)) < widest_access(row_bytes)) return {};
    const std::uintptr_t step = row_bytes / pitch;
    ScatteredRows result{lowest, static_cast<std::int32_t>(step), {}};
    result.spanning.rows = 0;
    result.spanning.stride = static_cast<std::int64_t>(pitch / element_bytes);
    for (const InMatrix& array : arrays) {
      const std::uintptr_t first_row = (address(array) - address(lowest)) / pitch;
      if (first_row + array.rows * step > INT32_MAX) return {};
      if (result.spanning.rows + array.rows > INT32_MAX) return {};
      result.pieces.push_back(
          {static_cast<std::int32_t>(result.spanning.rows), static_cast<std::int32_t>(first_row)});
      result.spanning.rows += array.rows;
    }
    return result;
  }

  Storage lay_out(Arena& arena, std::int64_t nnz) const {
    return {arena.take<Piece>(static_cast<std::int64_t>(pieces.size())),
            arena.take<std::uint32_t>(nnz)};
  }
};

}  // namespace cuembed::detail

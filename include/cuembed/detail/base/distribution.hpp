// What an initializer draws from, and which rows it is asked for.
#pragma once

#include <cstdint>
#include <string_view>

namespace cuembed::init {

/// Make one with `uniform`, `normal` or `constant`.
struct Distribution {
  enum class Kind : std::uint8_t { constant, uniform, normal };

  Kind kind = Kind::constant;
  /// Each number is `shift + scale * x`, where x is uniform between 0 and 1, or standard normal.
  double shift = 0;
  double scale = 0;
};

/// Row r of a matrix is given the numbers of id `first_row + r * row_step`, modulo 2^64. So a shard
/// gets the rows that it would have in the whole table.
struct Rows {
  std::uint64_t seed = 0;
  /// The table's name. Tables of different names get independent numbers from one seed.
  std::string_view name{};
  std::uint64_t first_row = 0;
  std::uint64_t row_step = 1;
};

}  // namespace cuembed::init

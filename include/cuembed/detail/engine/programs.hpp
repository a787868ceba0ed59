// A program is work in several phases, written once as ordinary code for both back ends. On the CPU
// one thread runs it, and shares each loop out. On the GPU every thread of a grid runs it, so it
// may branch only on values that all of them read alike: those that were written before a `sync`,
// and that nobody changes before the next.
//
// `run_program(context, size, program)` calls `program(grid)`. `size` is the length of its longest
// loop, or a guess. `run_phase` does the same for a program with no `sync`. The grid has:
//
//   for_each(count, f)
//       calls `f(i)` for each i below `count`, in any order
//   for_each_where(count, holds, f)
//       the same where `holds(i)`. It is for a quick test that few pass, and a slow `f`.
//   for_each_row(count, width, f)
//       calls `f(i, math, team)`, with teams for rows of about that width; see row_teams.hpp
//   for_each_probe<Cursor>(count, locate, use)
//       calls `use(i, locate(i, cursor))`. What `locate` returns has an `address`, which the CPU
//       prefetches. The cursor is a new one, or the one that the call for i - 1 has left.
//   tally(count, f)
//       calls `f(i, add)`, where `add(counter)` adds one
//   sync()
//       waits until every loop so far is complete
//   report(fault)
//       records it or, on the CPU, throws it at the end
#pragma once

#include "cuembed/detail/base/atomics.hpp"
#include "cuembed/detail/engine/transposed.hpp"

namespace cuembed::detail {

/// Numbers the set bits of a bitmap, by a prefix sum over a tree with 32 branches at each node.
class BitRanks {
 public:
  BitRanks() = default;

  template <class Memory>
  BitRanks(Memory& memory, std::int64_t most_words)
      : words(memory.template take<std::uint32_t>(most_words + 1)),
        sums_(memory.template take<std::uint32_t>(most_words + most_words / 16 + 16)) {}

  CUEMBED_HD bool has(std::int64_t bit) const { return ((words[bit / 32] >> bit % 32) & 1U) != 0; }

  /// Call this once the first `count` words are written and a `sync` has followed. It ends in one.
  CUEMBED_CALLS_EITHER_SIDE
  template <class Grid>
  CUEMBED_HD void scan(Grid& grid, std::int64_t count) {
    length_ = count + 1;
    std::uint32_t* level = sums_;
    for (std::int64_t length = length_; length > 1; length = ceil_div<std::int64_t>(length, 32)) {
      const std::uint32_t* const bits = level == sums_ ? words : nullptr;
      grid.for_each(ceil_div<std::int64_t>(length, 32), [=](std::int64_t node) {
        std::uint32_t own[32];
        CUEMBED_UNROLL
        for (int k = 0; k < 32; ++k) {
          const std::int64_t i = node * 32 + k;
          own[k] =
              bits != nullptr ? (i < count ? count_bits(bits[i]) : 0) : (i < length ? level[i] : 0);
        }
        std::uint32_t sum = 0;
        CUEMBED_UNROLL
        for (int k = 0; k < 32; ++k) {
          if (node * 32 + k < length) level[node * 32 + k] = sum;
          sum += own[k];
        }
        level[length + node] = sum;
      });
      grid.sync();
      level += length;
    }
  }

  /// How many set bits come before this one, which may be the one just after the last word.
  CUEMBED_HD std::uint32_t rank(std::int64_t bit) const {
    std::int64_t node = bit / 32;
    std::uint32_t sum = bit % 32 == 0 ? 0 : count_bits(words[node] << (32 - bit % 32));
    const std::uint32_t* level = sums_;
    for (std::int64_t length = length_; length > 1; length = ceil_div<std::int64_t>(length, 32)) {
      sum += level[node];
      level += length;
      node /= 32;
    }
    return sum;
  }

  std::uint32_t* words = nullptr;

 private:
  /// The tree's levels, from the words up. Each node holds the sum of the earlier ones that share
  /// its parent.
  std::uint32_t* sums_ = nullptr;
  std::int64_t length_ = 0;
};

}  // namespace cuembed::detail

// A stable parallel radix sort of positions by 32-bit keys.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "cuembed/cpu/context.hpp"

namespace cuembed::detail::cpu {

struct alignas(8) KeyedPosition {
  std::uint32_t key;
  std::int32_t position;
};

/// Sorts `items` by their keys, none above `largest_key`, and returns where they ended up: in
/// `items` or in `spare`, which is as long.
inline KeyedPosition* sort_by_key(CpuContext& context, KeyedPosition* items, KeyedPosition* spare,
                                  std::int64_t count, std::uint32_t largest_key) {
  const int key_bits = bit_width(largest_key);
  if (count < 2 || key_bits == 0) return items;
  // A short input is not worth many more counters than it has items.
  const int widest_digit = std::clamp(bit_width(count), 4, tuning::max_digit_bits);
  const int digit_bits = ceil_div(key_bits, ceil_div(key_bits, widest_digit));
  const std::int64_t digits = std::int64_t{1} << digit_bits;
  const auto mask = static_cast<std::uint32_t>(digits - 1);
  const std::int64_t parts = context.seats(count / tuning::task_indices);
  const std::int64_t length = ceil_div(count, parts);
  auto* counters = context.take<std::uint32_t>(parts * digits);
  std::fill_n(counters, parts * digits, 0U);

  for (int shift = 0; shift < key_bits; shift += digit_bits) {
    context.run_ranges(count, length, [=](std::int64_t begin, std::int64_t end) {
      std::uint32_t* counts = counters + begin / length * digits;
      const int low_bits = shift;  // a local, which the stores below cannot alias
      const std::uint32_t digit_mask = mask;
      for (std::int64_t i = begin; i < end; ++i) ++counts[(items[i].key >> low_bits) & digit_mask];
    });
    std::uint32_t before = 0;
    for (std::int64_t digit = 0; digit < digits; ++digit) {
      for (std::int64_t part = 0; part < parts; ++part) {
        before += std::exchange(counters[part * digits + digit], before);
      }
    }
    context.run_ranges(count, length, [=](std::int64_t begin, std::int64_t end) {
      std::uint32_t* next = counters + begin / length * digits;
      const int low_bits = shift;
      const std::uint32_t digit_mask = mask;
      for (std::int64_t i = begin; i < end; ++i) {
        const KeyedPosition item = items[i];
        spare[next[(item.key >> low_bits) & digit_mask]++] = item;
      }
      std::fill_n(next, digits, 0U);
    });
    std::swap(items, spare);
  }
  return items;
}

struct SortedPositions {
  const KeyedPosition* items;
  /// As many numbers as there are items, free for other use.
  std::int32_t* spare;
};

/// The positions below `count`, sorted by `key_of(position)`.
template <class KeyOf>
SortedPositions sort_positions(CpuContext& context, std::int64_t count, std::uint32_t largest_key,
                               const KeyOf& key_of) {
  auto* first = context.take<KeyedPosition>(2 * count);
  KeyedPosition* second = first + count;
  for_each(context, count, [&](std::int32_t i) { first[i] = {key_of(i), i}; });
  const KeyedPosition* sorted = sort_by_key(context, first, second, count, largest_key);
  return {sorted, reinterpret_cast<std::int32_t*>(sorted == first ? second : first)};
}

/// How many of the sorted items have a key below `key`.
inline std::int32_t count_below(const KeyedPosition* items, std::int64_t count, std::uint32_t key) {
  const auto is_below = [key](KeyedPosition item) { return item.key < key; };
  return static_cast<std::int32_t>(std::partition_point(items, items + count, is_below) - items);
}

}  // namespace cuembed::detail::cpu

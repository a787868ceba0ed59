// The two uses of the sort: entries by table row, and COO entries by bag.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuembed/core/transposed.hpp"
#include "cuembed/cpu/sort.hpp"

namespace cuembed::detail::cpu {

inline Lookups group_by_bag(CpuContext& context, const Lookups& lookups) {
  const std::int32_t nnz = lookups.nnz;
  const SortedPositions sorted = sort_positions(
      context, nnz, static_cast<std::uint32_t>(lookups.batch),
      [&](std::int32_t position) { return static_cast<std::uint32_t>(lookups.cuts[position]); });
  for_each(context, nnz, [&](std::int32_t i) { sorted.spare[i] = sorted.items[i].position; });

  const std::int64_t cuts = std::int64_t{lookups.batch} + 1;
  auto* offsets = context.take<std::int32_t>(cuts);
  context.run_ranges(cuts, tuning::task_indices, [&](std::int64_t begin, std::int64_t end) {
    std::int32_t entry = count_below(sorted.items, nnz, static_cast<std::uint32_t>(begin));
    for (std::int64_t bag = begin; bag < end; ++bag) {
      while (entry < nnz && sorted.items[entry].key < bag) ++entry;
      offsets[bag] = entry;
    }
  });

  Lookups grouped = lookups;
  grouped.layout = Layout::csr;
  grouped.cuts = offsets;
  grouped.order = sorted.spare;
  return grouped;
}

/// The same bags with a bag id for each position, which spares CSR ones a search for it.
inline Lookups with_bag_ids(CpuContext& context, const Lookups& lookups, std::int32_t* bag_ids) {
  if (lookups.layout != Layout::csr || lookups.batch == 0) return lookups;
  const std::int32_t first = lookups.offset(0);
  const auto fill = [&](std::int64_t begin, std::int64_t end) {
    auto position = static_cast<std::int32_t>(first + begin);
    for (std::int32_t bag = lookups.bag_of(position); position < first + end; ++bag) {
      const auto stop = std::min(lookups.offset(bag + 1), static_cast<std::int32_t>(first + end));
      for (; position < stop; ++position) bag_ids[position] = bag;
    }
  };
  context.run_ranges(lookups.offset(lookups.batch) - first, tuning::task_indices, fill);
  Lookups listed = lookups;
  listed.layout = Layout::coo;
  listed.cuts = bag_ids;
  return listed;
}

/// Fills `runs.words` from `runs.rows`, and returns the number of runs.
inline std::int32_t mark_runs(CpuContext& context, const Runs& runs, std::int64_t entries) {
  const auto words = ceil_div<std::int64_t>(runs.nnz, 32);
  context.run_ranges(words, tuning::task_indices / 8, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t word = begin; word < end; ++word) {
      const std::uint32_t* rows = runs.rows + word * 32;
      const std::int64_t last = entries - 1 - word * 32;
      std::uint32_t ends = last >= 0 && last < 32 ? 1U << last : 0U;
      for (std::int64_t i = 0; i < std::min<std::int64_t>(last, 32); ++i) {
        ends |= static_cast<std::uint32_t>(rows[i] != rows[i + 1]) << i;
      }
      runs.words[word] = {ends, static_cast<std::uint32_t>(count_bits(ends))};
    }
  });
  std::uint32_t before = 0;
  for (std::int64_t word = 0; word < words; ++word) {
    before += std::exchange(runs.words[word].runs_before, before);
  }
  return static_cast<std::int32_t>(before);
}

inline void sort_by_row(CpuContext& context, const Lookups& lookups, const Runs& runs) {
  // Absent entries sort behind all rows.
  const auto absent = static_cast<std::uint32_t>(lookups.num_rows);
  const SortedPositions sorted = with_integers(lookups.indices, [&](const auto* indices) {
    return sort_positions(context, lookups.nnz, absent, [&](std::int32_t position) {
      const bool is_present =
          lookups.is_present(indices[position]) && (!lookups.partial || lookups.covers(position));
      return is_present ? static_cast<std::uint32_t>(indices[position]) : absent;
    });
  });
  const std::int32_t entries = count_below(sorted.items, lookups.nnz, absent);

  const Lookups listed = with_bag_ids(context, lookups, sorted.spare);
  for_each(context, entries, [&](std::int32_t entry) {
    const KeyedPosition item = sorted.items[entry];
    runs.rows[entry] = item.key;
    runs.bags[entry] = static_cast<std::uint32_t>(listed.bag_of(item.position));
    if (runs.positions != nullptr) runs.positions[entry] = item.position;
  });
  if (runs.weights) {
    for_each(context, entries, [&](std::int32_t entry) {
      runs.weights.set(entry, lookups.weight<double>(sorted.items[entry].position));
    });
  }
  *runs.summary = {entries, mark_runs(context, runs, entries), 0};
}

}  // namespace cuembed::detail::cpu

// The two uses of the sort: the transpose, which orders entries by table row, and the grouping of
// COO entries by bag.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "cuembed/detail/base/divisor.hpp"
#include "cuembed/detail/cpu/runtime/check_entries.hpp"
#include "cuembed/detail/cpu/sort/sort.hpp"
#include "cuembed/detail/engine/transposed.hpp"

namespace cuembed::detail::cpu {

/// The CSR offsets of sorted bag ids.
template <class Id>
const std::int32_t* offsets_of(CpuContext& context, const Id* ids, const Lookups& lookups) {
  const std::int64_t offset_count = std::int64_t{lookups.batch} + 1;
  auto* offsets = context.take<std::int32_t>(offset_count);
  const std::int64_t ids_per_bag = lookups.nnz / offset_count + 1;
  const auto fill = [=, last = ids + lookups.nnz](std::int64_t begin, std::int64_t end) {
    const Id* id = std::lower_bound(ids, last, static_cast<Id>(begin));
    for (std::int64_t bag = begin; bag < end; ++bag) {
      while (id != last && *id < bag) ++id;
      offsets[bag] = static_cast<std::int32_t>(id - ids);
    }
  };
  context.run_ranges(offset_count, ceil_div(4 * tuning::task_indices, ids_per_bag), fill);
  return offsets;
}

inline Lookups group_by_bag(CpuContext& context, const Lookups& lookups) {
  const std::int32_t nnz = lookups.nnz;
  Lookups grouped = lookups;
  grouped.layout = Layout::csr;
  with_integers(lookups.offsets_or_ids, [&](const auto* ids) {
    const auto falls = [ids](std::int64_t i) { return ids[i] < ids[i - 1]; };
    if (nnz <= 1 || find_first(context, 1, nnz, falls) == nnz) {
      grouped.offsets_or_ids = offsets_of(context, ids, lookups);
      return;
    }
    const KeyedPositions sorted{context.take<std::uint32_t>(nnz), context.take<std::uint32_t>(nnz)};
    const auto key_of = [ids](std::int64_t i) { return static_cast<std::uint32_t>(ids[i]); };
    sort_positions(context, nnz, static_cast<std::uint32_t>(lookups.batch), key_of, sorted);
    grouped.offsets_or_ids = offsets_of(context, sorted.keys, lookups);
    grouped.order = reinterpret_cast<const std::int32_t*>(sorted.positions);
  });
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
  listed.offsets_or_ids = bag_ids;
  return listed;
}

/// The sort leaves each entry's position in `transposed.bags`. This stores the position or its
/// weight where the transpose wants them, and then replaces it with its bag. `lookups` are fixed or
/// COO.
inline void describe_entries(const Lookups& lookups, const TransposedView& transposed,
                             std::int64_t begin, std::int64_t end) {
  std::uint32_t* const found = transposed.bags;
  if (transposed.positions != nullptr)
    std::copy(found + begin, found + end, transposed.positions + begin);
  if (transposed.weights) {
    with_dtype(lookups.weights.dtype, [&](auto type) {
      using T = typename decltype(type)::type;
      const auto* given = static_cast<const T*>(lookups.weights.data);
      auto* kept = static_cast<Wide<T>*>(transposed.weights.data);
      for (std::int64_t i = begin; i < end; ++i) kept[i] = cast<Wide<T>>(given[found[i]]);
    });
  }
  if (lookups.layout == Layout::fixed) {
    const Divisor hotness(lookups.hotness);
    for (std::int64_t i = begin; i < end; ++i) found[i] = hotness.divide(found[i]);
    return;
  }
  with_integers(lookups.offsets_or_ids, [&](const auto* bag_ids) {
    for (std::int64_t i = begin; i < end; ++i)
      found[i] = static_cast<std::uint32_t>(bag_ids[found[i]]);
  });
}

/// Returns a mask whose bit i says whether `rows[i]` is the last of its run. `count` entries remain
/// from `rows` on.
inline std::uint32_t run_ends(const std::uint32_t* rows, std::int64_t count) {
  std::uint32_t ends = count >= 1 && count <= 32 ? 1U << (count - 1) : 0U;
  for (std::int64_t i = 0; i < std::min<std::int64_t>(count - 1, 32); ++i) {
    ends |= static_cast<std::uint32_t>(rows[i] != rows[i + 1]) << i;
  }
  return ends;
}

inline void sort_by_row(CpuContext& context, const Lookups& lookups,
                        const TransposedView& transposed) {
  // Absent entries sort behind all rows.
  const auto absent = static_cast<std::uint32_t>(lookups.num_rows);
  const std::int64_t first = lookups.partial ? lookups.offset(0) : 0;
  const std::int64_t last = lookups.partial ? lookups.offset(lookups.batch) : lookups.nnz;
  std::uint32_t* spare = with_integers(lookups.indices, [&](const auto* indices) {
    const auto key_of = [=](std::int64_t position) {
      const std::int64_t index = indices[position];
      const bool is_present = lookups.is_present(index) && position >= first && position < last;
      return is_present ? static_cast<std::uint32_t>(index) : absent;
    };
    return sort_positions(context, lookups.nnz, absent, key_of, {transposed.rows, transposed.bags});
  });
  const std::int64_t entries =
      std::lower_bound(transposed.rows, transposed.rows + lookups.nnz, absent) - transposed.rows;

  const Lookups listed = with_bag_ids(context, lookups, reinterpret_cast<std::int32_t*>(spare));
  static_assert(tuning::task_indices % 32 == 0, "a task has whole words");
  context.run_ranges(lookups.nnz, tuning::task_indices, [&](std::int64_t begin, std::int64_t end) {
    if (begin < entries) describe_entries(listed, transposed, begin, std::min(end, entries));
    for (std::int64_t entry = begin; entry < end; entry += 32) {
      const std::uint32_t ends = run_ends(transposed.rows + entry, entries - entry);
      transposed.words[entry / 32] = {ends, static_cast<std::uint32_t>(count_bits(ends))};
    }
  });
  std::uint32_t before = 0;
  for (std::int64_t word = 0; word < ceil_div<std::int64_t>(lookups.nnz, 32); ++word) {
    before += std::exchange(transposed.words[word].runs_before, before);
  }
  *transposed.summary = {static_cast<std::int32_t>(entries), static_cast<std::int32_t>(before), 0};
}

}  // namespace cuembed::detail::cpu

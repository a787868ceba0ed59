// Finds the first bad offset, bag id or index of a call, before anything is written.
#pragma once

#include <atomic>
#include <cstdint>

#include "cuembed/cpu/context.hpp"
#include "cuembed/cpu/simd.hpp"

namespace cuembed::detail::cpu {

/// The first of the numbers from `first` up to `last` that `is_bad`, or else `last`.
template <class IsBad>
std::int64_t find_first(CpuContext& context, std::int64_t first, std::int64_t last,
                        const IsBad& is_bad) {
  std::atomic<std::int64_t> found{last};
  const auto search = [&](std::int64_t begin, std::int64_t end) {
    // Counting has no early exit, so it is vectorised.
    std::int64_t bad = 0;
    with_best_math([&](auto math) {
      math.run([&] {
        const IsBad local = is_bad;
        std::int64_t count = 0;
        for (std::int64_t i = first + begin; i < first + end; ++i) count += local(i) ? 1 : 0;
        bad = count;
      });
    });
    if (bad == 0) return;
    std::int64_t i = first + begin;
    while (i < first + end - 1 && !is_bad(i)) ++i;
    std::int64_t earliest = found.load();
    while (i < earliest && !found.compare_exchange_weak(earliest, i)) {
    }
  };
  context.run_ranges(last - first, 4 * tuning::task_indices, search);
  return found.load();
}

template <class IsBad, class FaultAt>
void check_range(CpuContext& context, std::int64_t first, std::int64_t last, const IsBad& is_bad,
                 const FaultAt& fault_at) {
  const std::int64_t bad = find_first(context, first, last, is_bad);
  if (bad != last) throw_fault(context.operation(), fault_at(bad));
}

inline void check_cuts(CpuContext& context, const Lookups& lookups) {
  if (lookups.layout == Layout::csr) {
    check_range(
        context, 0, std::int64_t{lookups.batch} + 1,
        [&](std::int64_t i) { return lookups.offset_fault(i).kind != FaultKind::none; },
        [&](std::int64_t i) { return lookups.offset_fault(i); });
  } else if (lookups.layout == Layout::coo) {
    check_range(
        context, 0, lookups.nnz, [&](std::int64_t i) { return !lookups.in_batch(lookups.cuts[i]); },
        [&](std::int64_t i) { return lookups.bag_id_fault(i); });
  }
}

inline void check_indices(CpuContext& context, const Lookups& lookups) {
  const bool is_coo = lookups.layout == Layout::coo;
  const auto check = [&](const auto* indices, const auto& position_of) {
    check_range(
        context, is_coo ? 0 : lookups.begin_of(0),
        is_coo ? lookups.nnz : lookups.begin_of(lookups.batch),
        [lookups, indices, position_of](std::int64_t i) {
          // As `is_bad`, without its branches.
          const std::int64_t index = indices[position_of(i)];
          const bool is_inside = lookups.in_table(index);
          const bool is_padding = lookups.padding == index;
          return !(is_inside | (lookups.has_padding & is_padding));
        },
        [&](std::int64_t i) {
          return lookups.index_fault(indices[position_of(i)], position_of(i));
        });
  };
  with_integers(lookups.indices, [&](const auto* indices) {
    if (lookups.order == nullptr) return check(indices, [](std::int64_t i) { return i; });
    check(indices, [order = lookups.order](std::int64_t i) { return order[i]; });
  });
}

inline void check_entries(CpuContext& context, const Lookups& lookups) {
  check_cuts(context, lookups);
  check_indices(context, lookups);
}

}  // namespace cuembed::detail::cpu

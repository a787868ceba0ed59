// Finds the first bad offset, bag id or index of a call, before anything is written.
#pragma once

#include <atomic>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "cuembed/detail/cpu/runtime/context.hpp"
#include "cuembed/detail/cpu/simd/simd.hpp"

namespace cuembed::detail::cpu {

/// Returns the first number from `first` up to `last` that `is_bad`, or else `last`. The loop
/// vectorises best if `is_bad` returns an integer as wide as the data that it reads.
template <class IsBad>
std::int64_t find_first(CpuContext& context, std::int64_t first, std::int64_t last,
                        const IsBad& is_bad) {
  std::atomic<std::int64_t> found{last};
  const auto search = [&](std::int64_t begin, std::int64_t end) {
    bool has_bad = false;
    with_best_math([&](auto math) {
      math.run([&] {
        const IsBad local = is_bad;
        decltype(+local(0)) any = 0;
        // With no early exit it is vectorised.
        for (std::int64_t i = first + begin; i < first + end; ++i) any |= local(i);
        has_bad = any != 0;
      });
    });
    if (!has_bad) return;
    std::int64_t i = first + begin;
    while (i < first + end - 1 && !is_bad(i)) ++i;
    std::int64_t earliest = found.load();
    while (i < earliest && !found.compare_exchange_weak(earliest, i)) {
    }
  };
  context.run_ranges(last - first, tuning::checked_indices, search);
  return found.load();
}

template <class IsBad, class FaultAt>
void check_range(CpuContext& context, std::int64_t first, std::int64_t last, const IsBad& is_bad,
                 const FaultAt& fault_at) {
  const std::int64_t bad = find_first(context, first, last, is_bad);
  if (bad != last) throw_fault(context.operation(), fault_at(bad));
}

/// A range test without branches: nonzero unless `least <= value <= most`. It needs `least >= 0`
/// and `most >= -1`.
template <class Integer>
auto outside(Integer value, Integer least, Integer most) {
  using Bits = std::make_unsigned_t<Integer>;
  const auto bits = static_cast<Bits>(value);
  constexpr Bits top = Bits{1} << std::numeric_limits<Integer>::digits;
  return (bits | (bits - static_cast<Bits>(least)) | (static_cast<Bits>(most) - bits)) & top;
}

inline void check_bags(CpuContext& context, const Lookups& lookups) {
  if (lookups.layout == Layout::fixed) return;
  const auto check_offset = [&](std::int64_t i) {
    const Fault fault = lookups.offset_fault(i);
    if (fault.kind != FaultKind::none) throw_fault(context.operation(), fault);
  };
  with_integers(lookups.offsets_or_ids, [&](const auto* array) {
    using Integer = std::decay_t<decltype(*array)>;
    if (lookups.layout == Layout::coo) {
      const Integer most = lookups.batch - 1;
      return check_range(
          context, 0, lookups.nnz,
          [array, most](std::int64_t i) { return outside<Integer>(array[i], 0, most); },
          [&](std::int64_t i) { return lookups.bag_id_fault(i); });
    }
    const Integer most = lookups.nnz;
    check_offset(0);
    check_range(
        context, 1, std::int64_t{lookups.last_stored_offset()} + 1,
        [array, most](std::int64_t i) { return outside(array[i], array[i - 1], most); },
        [&](std::int64_t i) { return lookups.offset_fault(i); });
    check_offset(lookups.batch);
  });
}

inline void check_indices(CpuContext& context, const Lookups& lookups) {
  const bool is_coo = lookups.layout == Layout::coo;
  const auto check = [&](const auto* indices, const auto& position_of) {
    using Integer = std::decay_t<decltype(*indices)>;
    const auto most = static_cast<Integer>(
        std::min<std::int64_t>(lookups.num_rows - 1, std::numeric_limits<Integer>::max()));
    // A padding that no index can equal is as good as none.
    const auto padding = static_cast<Integer>(lookups.padding);
    const bool has_padding = lookups.has_padding && padding == lookups.padding;
    const Integer padding_mask = has_padding ? 0 : -1;
    check_range(
        context, is_coo ? 0 : lookups.begin_of(0),
        is_coo ? lookups.nnz : lookups.begin_of(lookups.batch),
        [=](std::int64_t i) {
          const Integer index = indices[position_of(i)];
          return outside<Integer>(index, 0, most) & (index == padding ? padding_mask : Integer{-1});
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
  check_bags(context, lookups);
  check_indices(context, lookups);
}

/// There is nothing to fill on the CPU, where `check_entries` has thrown for any bad bag.
template <class Job>
void fill_bad_bags(CpuContext& /*context*/, const Job& /*job*/) {}

}  // namespace cuembed::detail::cpu

// The row reduce engine: one dot product for each row. Jobs are described in engine/row_jobs.hpp.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuembed/detail/cpu/runtime/check_entries.hpp"
#include "cuembed/detail/cpu/simd/prefetch.hpp"
#include "cuembed/detail/cpu/simd/simd.hpp"

namespace cuembed::detail::cpu {

/// Reduces `chains` times N columns at a time from `column` on, while there are that many before
/// `end`. Each chain has sums of its own, so that no addition waits for the one before.
template <class Math, int N, int chains, class Job>
typename Job::Acc reduce_columns(const Job& job, typename Job::Operands operands, int& column,
                                 int end) {
  if (column + chains * N > end) return 0;
  using Acc = typename Job::Acc;
  using Sums = vec<Acc, N>;
  Sums sums[chains] = {};
  while (column + chains * N <= end) {
    CUEMBED_CPU_UNROLL
    for (int chain = 0; chain < chains; ++chain, column += N) {
      // GCC would keep sums that pass through the portable fma in scalar registers.
      const Sums products = fma(widened<Acc, Math>(job.template load<N>(operands, column)),
                                job.template factors<Math, N>(operands, column), Sums{});
      sums[chain] = Math::fma(1, products, sums[chain]);
    }
  }
  CUEMBED_CPU_UNROLL
  for (int chain = 1; chain < chains; ++chain) sums[0] = Math::fma(1, sums[chain], sums[0]);
  return sum(sums[0]);
}

template <class Math, class Job>
typename Job::Acc reduce_row(const Job& job, typename Job::Operands operands, int column, int end) {
  auto total = reduce_columns<Math, 8, 4>(job, operands, column, end);
  total += reduce_columns<Math, 8, 1>(job, operands, column, end);
  return total + reduce_columns<Math, 1, 1>(job, operands, column, end);
}

template <class Math, class Job>
void reduce_range(const Job& job, std::int64_t row_bytes, std::int64_t begin, std::int64_t end) {
  const auto locate = [&](std::int64_t i) {
    return job.locate(static_cast<std::int32_t>(i), IgnoreFault{});
  };
  const std::int64_t lead_bytes = std::min(row_bytes, tuning::row_lead_bytes);
  const auto reduce = [&](std::int64_t i, typename Job::Operands operands, const void* later) {
    if (later != nullptr) prefetch(later, 0, lead_bytes);
    job.write(static_cast<std::int32_t>(i),
              reduce_row<Math>(job, operands, 0, job.width_of(operands)));
  };
  for_each_row(begin, end, row_bytes, locate, reduce);
}

template <class Job>
void reduce_rows(CpuContext& context, const Lookups& lookups, const Job& job) {
  const std::int64_t bytes = job.width() * std::int64_t{sizeof(typename Job::Element)};
  context.run_ranges(lookups.nnz, rows_per_task(bytes), [&](std::int64_t begin, std::int64_t end) {
    with_best_math([&](auto math) {
      using Math = decltype(math);
      Math::run([&] { reduce_range<Math>(job, bytes, begin, end); });
    });
  });
}

}  // namespace cuembed::detail::cpu

// The row reduce: one number from all the columns of a row.
#pragma once

#include <cstdint>

#include "cuembed/cpu/check_entries.hpp"
#include "cuembed/cpu/prefetch.hpp"
#include "cuembed/cpu/simd.hpp"

namespace cuembed::detail::cpu {

/// Reduces N columns at a time from `column` on, while there are that many.
template <class Math, int N, class Job>
typename Job::Acc reduce_columns(const Job& job, typename Job::Operands operands, int& column) {
  if (column + N > job.width()) return 0;
  using Sums = vec<typename Job::Acc, N>;
  Sums sums{};
  for (; column + N <= job.width(); column += N) {
    // GCC would keep sums that pass through the job in scalar registers.
    const Sums products = job.template multiply_add<Math>(
        operands, column, job.template load<N>(operands, column), Sums{});
    sums = Math::fma(1, products, sums);
  }
  return sum(sums);
}

template <class Math, class Job>
void reduce_range(const Job& job, std::int64_t row_bytes, std::int64_t begin, std::int64_t end) {
  const auto locate = [&](std::int64_t i) {
    return job.locate(static_cast<std::int32_t>(i), IgnoreFault{});
  };
  for_each_row(begin, end, row_bytes, locate, [&](std::int64_t i, typename Job::Operands operands) {
    int column = 0;
    const auto blocks = reduce_columns<Math, 8>(job, operands, column);
    const auto rest = reduce_columns<Math, 1>(job, operands, column);
    job.write(static_cast<std::int32_t>(i), blocks + rest);
  });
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

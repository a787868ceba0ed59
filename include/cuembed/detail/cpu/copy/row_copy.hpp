// The row copy engine: each output row is a source row or a fill pattern. Jobs are described in
// engine/row_jobs.hpp.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "cuembed/detail/cpu/copy/row_mover.hpp"
#include "cuembed/detail/cpu/runtime/check_entries.hpp"
#include "cuembed/detail/engine/row_jobs.hpp"

namespace cuembed::detail::cpu {

/// If several threads fault the same huge page in at once, the kernel zeroes a page for each and
/// keeps one. So a large output is shared out in ranges of several pages.
inline std::int64_t written_rows_per_task(const CpuContext& context, std::int64_t rows,
                                          std::int64_t bytes) {
  const std::int64_t share = ceil_div<std::int64_t>(rows, context.threads_for(rows));
  if (rows * bytes < 2 * tuning::huge_page_bytes) return rows_per_task(bytes);
  return std::min(share, ceil_div(2 * tuning::huge_page_bytes, bytes));
}

/// Zeroes the rows of `out` from `first` on.
inline void zero_rows(CpuContext& context, OutMatrix out, std::int64_t first = 0) {
  const std::int64_t bytes = row_bytes(out);
  const auto zero = [&](std::int64_t begin, std::int64_t end) {
    const std::int64_t together = out.stride == out.width ? end - begin : 1;
    for (std::int64_t row = first + begin; row < first + end; row += together) {
      std::memset(row_address(out, row), 0, static_cast<std::size_t>(together * bytes));
    }
  };
  context.run_ranges(out.rows - first, written_rows_per_task(context, out.rows - first, bytes),
                     zero);
}

inline void fill_row(char* row, std::int64_t bytes, std::uint64_t pattern) {
  if (pattern == 0) {
    std::memset(row, 0, static_cast<std::size_t>(bytes));
    return;
  }
  std::int64_t at = 0;
  for (; at + 8 <= bytes; at += 8) std::memcpy(row + at, &pattern, 8);
  std::memcpy(row + at, &pattern, static_cast<std::size_t>(bytes - at));
}

/// `job` and `out` are passed by value, so that the compiler knows the stores cannot alias them.
template <class Job, class Out>
void move_rows(const Job job, const Out out, std::int64_t begin, std::int64_t end) {
  struct Source {
    const void* row;
  };
  const std::int64_t bytes = row_bytes(out);
  const RowMover mover(row_count(out), bytes);
  std::int64_t key = no_key;
  const auto locate = [&](std::int64_t i) {
    key = job.read(i, key);
    return Source{job.locate(i, key, IgnoreFault{})};
  };
  for_each_row(begin, end, bytes, locate, [&](std::int64_t i, Source source, const void* later) {
    if (source.row == nullptr) return fill_row(row_address(out, i), bytes, job.fill());
    mover.move(row_address(out, i), static_cast<const char*>(source.row), later);
  });
  mover.finish();
}

template <class Job, class Out>
void copy_range(const Job& job, const Out& out, std::int64_t begin, std::int64_t end) {
  with_best_math([&](auto math) { math.run([&] { move_rows(job, out, begin, end); }); });
}

/// Throws the first of a job's faults.
template <class Job>
void run_checks(CpuContext& context, const Job& job) {
  check_range(
      context, 0, job.checks(),
      [&](std::int64_t i) { return job.fault(i).kind != FaultKind::none; },
      [&](std::int64_t i) { return job.fault(i); });
}

template <class Job, class Out>
void copy_rows(CpuContext& context, const Job& job, const Out& out) {
  if (job.checks() > 0) run_checks(context, job);
  const std::int64_t rows = row_count(out);
  context.run_ranges(
      rows, written_rows_per_task(context, rows, row_bytes(out)),
      [&](std::int64_t begin, std::int64_t end) { copy_range(job, out, begin, end); });
}

}  // namespace cuembed::detail::cpu

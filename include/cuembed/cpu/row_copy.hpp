// The row copy: each output row is a source row or zeros.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "cuembed/cpu/check_entries.hpp"
#include "cuembed/cpu/prefetch.hpp"

namespace cuembed::detail::cpu {

inline std::int64_t row_bytes(const OutMatrix& m) { return m.width * size_of(m.dtype); }

inline char* row_address(const OutMatrix& m, std::int64_t row) {
  return static_cast<char*>(m.data) + row * m.stride * size_of(m.dtype);
}

/// Threads that first touch the same huge page each clear one, and all but one in vain. So a large
/// output is shared out in stretches of whole pages.
inline std::int64_t written_rows_per_task(const CpuContext& context, std::int64_t rows,
                                          std::int64_t bytes) {
  const std::int64_t share = ceil_div<std::int64_t>(rows, context.seats(rows));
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

template <class Job>
void copy_rows(CpuContext& context, const Job& job, OutMatrix out) {
  struct Source {
    const void* row;
  };
  const std::int64_t bytes = row_bytes(out);
  const auto locate = [&](std::int64_t i) {
    return Source{job.locate(i, job.read(i), IgnoreFault{})};
  };
  const auto copy = [&](std::int64_t i, Source source) {
    if (source.row != nullptr) {
      std::memcpy(row_address(out, i), source.row, static_cast<std::size_t>(bytes));
    } else {
      std::memset(row_address(out, i), 0, static_cast<std::size_t>(bytes));
    }
  };
  context.run_ranges(
      out.rows, written_rows_per_task(context, out.rows, bytes),
      [&](std::int64_t begin, std::int64_t end) { for_each_row(begin, end, bytes, locate, copy); });
}

}  // namespace cuembed::detail::cpu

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

/// Zeroes the rows of `out` from `first` on.
inline void zero_rows(CpuContext& context, OutMatrix out, std::int64_t first = 0) {
  const std::int64_t bytes = row_bytes(out);
  const auto zero = [&](std::int64_t begin, std::int64_t end) {
    const std::int64_t together = out.stride == out.width ? end - begin : 1;
    for (std::int64_t row = first + begin; row < first + end; row += together) {
      std::memset(row_address(out, row), 0, static_cast<std::size_t>(together * bytes));
    }
  };
  context.run_ranges(out.rows - first, rows_per_task(bytes), zero);
}

template <class Job>
void copy_rows(CpuContext& context, const Job& job, OutMatrix out) {
  const std::int64_t bytes = row_bytes(out);
  const int ahead = prefetch_distance(bytes);
  // The processor follows a long row by itself once it has seen the start.
  const std::int64_t lead_bytes = std::min<std::int64_t>(bytes, 8 * tuning::cache_line);
  context.run_ranges(out.rows, rows_per_task(bytes), [&](std::int64_t begin, std::int64_t end) {
    const void* sources[tuning::window];
    const auto source = [&](std::int64_t i) -> const void*& {
      return sources[static_cast<std::size_t>(i) % tuning::window];
    };
    std::int64_t located = begin;
    for (std::int64_t i = begin; i < end; ++i) {
      while (located < std::min(i + tuning::touch_lead, end)) {
        for (const auto stop = std::min(located + tuning::burst, end); located < stop; ++located) {
          source(located) = job.locate(located, job.read(located), IgnoreFault{});
          touch(source(located));
        }
      }
      if (i + ahead < located) prefetch(source(i + ahead), 0, lead_bytes);
      if (const void* row = source(i)) {
        std::memcpy(row_address(out, i), row, static_cast<std::size_t>(bytes));
      } else {
        std::memset(row_address(out, i), 0, static_cast<std::size_t>(bytes));
      }
    }
  });
}

}  // namespace cuembed::detail::cpu

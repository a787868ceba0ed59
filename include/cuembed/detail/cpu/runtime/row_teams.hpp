// Runs a job of engine/row_teams.hpp on each row, with one thread to a row.
#pragma once

#include <cstdint>
#include <mutex>

#include "cuembed/detail/cpu/runtime/context.hpp"
#include "cuembed/detail/cpu/simd/simd.hpp"

namespace cuembed::detail::cpu {

struct OneThread {
  static constexpr int block = 8;

  CUEMBED_HD static int size() { return 1; }
  CUEMBED_HD static int member() { return 0; }

  template <class Value>
  CUEMBED_HD static Value join(const Value& value) {
    return value;
  }
};

/// Throws the fault of the first row that has one.
template <class Job>
void run_row_teams(CpuContext& context, std::int64_t rows, std::int64_t width, const Job& job) {
  Fault first{FaultKind::none, 0, rows};
  std::mutex guard;
  context.run_ranges(rows, rows_per_task(4 * width), [&](std::int64_t row, std::int64_t end) {
    FaultKind kind = FaultKind::none;
    with_best_math([&](auto math) {
      math.run([&] {
        const Job local = job;  // Stores cannot alias a local copy.
        for (; row < end; ++row) {
          kind = local.template run<decltype(math)>(row, OneThread{});
          if (kind != FaultKind::none) return;
        }
      });
    });
    if (kind == FaultKind::none) return;
    const std::lock_guard<std::mutex> lock(guard);
    if (row < first.position) first = {kind, 0, row};
  });
  if (first.kind != FaultKind::none) throw_fault(context.operation(), first);
}

}  // namespace cuembed::detail::cpu

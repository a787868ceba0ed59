// Runs a job of tables/cache/lists.hpp.
#pragma once

#include "cuembed/detail/base/checks.hpp"
#include "cuembed/detail/cpu/runtime/context.hpp"
#include "cuembed/detail/tables/cache/lists.hpp"

namespace cuembed::detail::cpu {

template <class Job>
void run_list(CpuContext& context, ListSize size, Mapping mapping, const Job& job) {
  // A row of a mapped file may wait for the disk, so the threads take few at a time.
  constexpr std::int64_t task_rows = 256;
  const std::int64_t length =
      mapping == Mapping::thread_per_item ? tuning::task_indices : task_rows;
  context.run_ranges(size.get(), length, [&](std::int64_t begin, std::int64_t end) {
    const Job local = job;  // Stores cannot alias a local copy.
    CacheCounts counts;
    for (std::int64_t i = begin; i < end; ++i) local(i, ThreadGroup{}, counts);
    counts.flush();
  });
}

inline void check_reachable(CpuContext& /*context*/, const Region& /*memory*/) {}

}  // namespace cuembed::detail::cpu

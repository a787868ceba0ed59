// Many row copies as one piece of work, so that small members keep the threads busy too.
#pragma once

#include <algorithm>
#include <vector>

#include "cuembed/detail/cpu/copy/row_copy.hpp"
#include "cuembed/detail/engine/groups.hpp"

namespace cuembed::detail::cpu {

inline void copy_group(CpuContext& context, const std::vector<IndexSelect>& group,
                       bool /*nan_if_bad*/) {
  const auto size = static_cast<int>(group.size());
  const auto cost_of = [&](int m) { return row_cost(row_bytes(group[m].out)); };
  std::vector<std::int64_t> costs_before{0};
  for (int m = 0; m < size; ++m) {
    check_indices(context, member_job(m, group[m]).lookups);
    costs_before.push_back(costs_before.back() + group[m].out.rows * cost_of(m));
  }

  // The members' rows are laid end to end by cost, and a task takes those that begin in its range.
  const auto copy = [&](std::int64_t begin, std::int64_t end) {
    int m = last_where(size, [&](int i) { return costs_before[i] <= begin; });
    for (; costs_before[m] < end; ++m) {
      const auto row_at = [&](std::int64_t cost) {
        const std::int64_t own = std::max<std::int64_t>(cost - costs_before[m], 0);
        return std::min(ceil_div(own, cost_of(m)), group[m].out.rows);
      };
      copy_range(member_job(m, group[m]), group[m].out, row_at(begin), row_at(end));
    }
  };
  const std::int64_t units = ceil_div(costs_before.back(), tuning::task_bytes);
  context.run_ranges(costs_before.back(),
                     written_rows_per_task(context, units, tuning::task_bytes) * tuning::task_bytes,
                     copy);
}

}  // namespace cuembed::detail::cpu

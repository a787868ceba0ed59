// Work on a set of tables. Small parts run side by side, each on one thread. Large ones run in
// turn, each on all the threads.
#pragma once

#include <algorithm>
#include <exception>
#include <functional>
#include <numeric>
#include <vector>

#include "cuembed/detail/cpu/reduce/gather_reduce.hpp"
#include "cuembed/detail/engine/parts.hpp"

namespace cuembed::detail::cpu {

template <class Values, class T>
void upload(CpuContext& /*context*/, const Values& values, T* destination) {
  std::copy(values.begin(), values.end(), destination);
}

template <class Grads>
void zero_gradients(CpuContext& context, const Grads& grads, const CompressedGrad* /*uploaded*/) {
  for (const CompressedGrad& grad : grads) zero_rows(context, grad.values);
}

inline void zero_unnamed_rows(CpuContext& context, OutMatrix out,
                              const TransposedView& /*transposed*/) {
  zero_rows(context, out);
}

/// Calls `run(context, p)` for each part, and throws the error of the first that has one. The
/// `scratch_bytes(p, threads)` of all are set aside first, so that running out of memory cannot
/// leave some tables updated and others not.
inline void run_parts(CpuContext& context, const std::vector<std::int64_t>& costs,
                      const std::function<std::size_t(int, int)>& scratch_bytes,
                      const std::function<void(CpuContext&, int)>& run) {
  const std::int64_t total = std::accumulate(costs.begin(), costs.end(), std::int64_t{0});
  const int all_threads = context.threads_for_bytes(total);
  const std::int64_t most_alone = total / all_threads / tuning::small_parts_per_thread;
  const auto count = static_cast<int>(costs.size());
  std::size_t small_bytes = 0;
  std::size_t large_bytes = 0;
  for (int p = 0; p < count; ++p) {
    const bool is_small = costs[p] <= most_alone;
    std::size_t& most = is_small ? small_bytes : large_bytes;
    if (costs[p] > 0) most = std::max(most, scratch_bytes(p, is_small ? 1 : all_threads));
  }
  char* const reserved = context.take<char>(
      static_cast<std::int64_t>(std::max(all_threads * small_bytes, large_bytes)));
  std::vector<std::exception_ptr> errors(costs.size());
  const auto run_on = [&](int threads, Buffer scratch, int p) noexcept {
    try {
      CpuContext own(context.operation(), threads, scratch);
      run(own, p);
    } catch (...) {
      errors[p] = std::current_exception();
    }
  };
  // A thread takes neighbours together, since their columns share the output's cache lines.
  std::vector<int> firsts{0};
  for (std::int64_t p = 0, gathered = 0; p < count; ++p) {
    if (costs[p] <= most_alone) gathered += costs[p];
    if (gathered * 4 < most_alone && p + 1 < count) continue;
    firsts.push_back(static_cast<int>(p) + 1);
    gathered = 0;
  }
  const auto run_small = [&](std::int64_t task, int thread) {
    for (int p = firsts[task]; p < firsts[task + 1]; ++p) {
      if (costs[p] <= most_alone) run_on(1, {reserved + thread * small_bytes, small_bytes}, p);
    }
  };
  context.run_tasks(static_cast<std::int64_t>(firsts.size()) - 1, run_small, all_threads);
  for (int p = 0; p < count; ++p) {
    if (costs[p] > most_alone) run_on(all_threads, {reserved, large_bytes}, p);
  }
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

template <class Parts, class Reducer>
void gather_reduce_parts(CpuContext& context, const Parts& parts, const PartsShape& shape,
                         Reducer reducer) {
  const auto run = [&](CpuContext& own, int p) {
    const auto part = parts(p);
    if (part.source.width() > 0) gather_reduce(own, part.segments, part.source, reducer, part.sink);
  };
  if (shape.count == 1) {
    run(context, 0);
  } else {
    std::vector<std::int64_t> costs(shape.count);
    for (int p = 0; p < shape.count; ++p) {
      const auto part = parts(p);
      if (part.source.width() > 0) costs[p] = cost_of(walk_of(part.segments), part.source);
    }
    const auto scratch_bytes = [&](int p, int threads) {
      const auto part = parts(p);
      return scratch_bytes_of<Reducer>(walk_of(part.segments).steps(), part.source, threads);
    };
    run_parts(context, costs, std::cref(scratch_bytes), std::cref(run));
  }
  for (int p = 0; p < shape.count; ++p) parts.done(p);
}

}  // namespace cuembed::detail::cpu

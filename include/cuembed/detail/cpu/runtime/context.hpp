// The context of a CPU call: its scratch memory and its threads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <new>
#include <vector>

#include "cuembed/detail/base/arena.hpp"
#include "cuembed/detail/base/devices.hpp"
#include "cuembed/detail/cpu/runtime/huge_pages.hpp"
#include "cuembed/detail/cpu/runtime/thread_pool.hpp"
#include "cuembed/detail/cpu/runtime/threads.hpp"

namespace cuembed::detail::cpu {

/// The `report` function that jobs get on the CPU, where `check_entries` has already thrown for any
/// bad entry.
struct IgnoreFault {
  CUEMBED_HD void operator()(const Fault& /*fault*/) const {}
};

class CpuContext {
 public:
  static constexpr bool on_gpu = false;
  IgnoreFault report;

  CpuContext(const Cpu& device, Operation operation) : operation_(operation) {
    require(device.threads >= 0, operation, "threads must not be negative, got ", device.threads);
    threads_ =
        std::min(device.threads > 0 ? device.threads : default_threads(), tuning::max_threads);
  }

  /// A context for one part of a table set's call. It takes scratch from `reserved` while that
  /// lasts.
  CpuContext(Operation operation, int threads, Buffer reserved)
      : operation_(operation),
        threads_(threads),
        reserved_(reserved.data),
        reserved_bytes_(reserved.bytes) {}

  Operation operation() const { return operation_; }

  /// The threads that share this many tasks.
  int threads_for(std::int64_t tasks) const {
    return static_cast<int>(std::clamp<std::int64_t>(tasks, 1, threads_));
  }

  /// An uninitialised array that lasts as long as the context.
  template <class T>
  T* take(std::int64_t count) {
    if (reserved_bytes_ > 0) {
      T* const array = reserved_.take<T>(count);
      if (reserved_.bytes_needed() <= reserved_bytes_) return array;
    }
    Arena sizing;
    sizing.take<T>(count);
    Memory memory(new char[sizing.bytes_needed()]);
    prefer_huge_pages(memory.get(), sizing.bytes_needed());
    scratch_.reserve(8);
    scratch_.push_back(std::move(memory));
    return Arena(scratch_.back().get()).take<T>(count);
  }

  /// What is taken between a mark and the rewind to it is freed.
  std::size_t mark() const { return scratch_.size(); }
  void rewind(std::size_t mark) { scratch_.resize(mark); }

  /// The threads that this many bytes of work are worth.
  int threads_for_bytes(std::int64_t bytes) const {
    return threads_for(ceil_div(bytes, tuning::task_bytes));
  }

  /// Calls `f(task, thread)`, which must not throw, for each task. See `ThreadPool::Task`.
  template <class F>
  void run_tasks(std::int64_t tasks, const F& f, int most_threads = tuning::max_threads) const {
    const ThreadPool::Task call = [](const void* closure, std::int64_t task, int thread) {
      (*static_cast<const F*>(closure))(task, thread);
    };
    run_erased(std::min(threads_for(tasks), most_threads), tasks, call, &f);
  }

  /// Splits the numbers below `count` into ranges of `length`, and calls `f(begin, end)` for each.
  template <class F>
  void run_ranges(std::int64_t count, std::int64_t length, const F& f) const {
    run_tasks(ceil_div(count, length), [&](std::int64_t task, int /*thread*/) {
      f(task * length, std::min(count, (task + 1) * length));
    });
  }

 private:
  using Memory = std::unique_ptr<char[]>;

  static void run_erased(int threads, std::int64_t tasks, ThreadPool::Task call,
                         const void* closure) {
    try {
      if (threads > 1) return ThreadPool::shared().run(threads, tasks, call, closure);
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
      // The pool has started no task. Giving up here could leave an update half made.
    }
    for (std::int64_t task = 0; task < tasks; ++task) call(closure, task, 0);
  }

  Operation operation_;
  int threads_ = 1;
  Arena reserved_;
  std::size_t reserved_bytes_ = 0;
  std::vector<Memory> scratch_;
};

/// The cost of a row of this size, in bytes, for sharing work out among threads.
inline std::int64_t row_cost(std::int64_t row_bytes) {
  return row_bytes + tuning::row_overhead_bytes;
}

/// The rows of this size that make a task.
inline std::int64_t rows_per_task(std::int64_t row_bytes) {
  return ceil_div(tuning::task_bytes, row_cost(row_bytes));
}

template <class F>
void for_each(CpuContext& context, std::int64_t count, const F& f) {
  context.run_ranges(count, tuning::task_indices, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) f(static_cast<std::int32_t>(i));
  });
}

/// Calls `f` with the integers as a typed pointer, which keeps their type out of its loops.
template <class F>
auto with_integers(InIntegers integers, const F& f) {
  if (integers.is_64_bit) return f(static_cast<const std::int64_t*>(integers.data));
  return f(static_cast<const std::int32_t*>(integers.data));
}

// The CPU gives all its threads to one step at a time.
inline bool may_overlap_sort(const CpuContext& /*context*/, std::int64_t /*keys*/,
                             bool /*is_set*/) {
  return false;
}
template <class Sort>
void sort_before_pooling(CpuContext& /*context*/, bool /*has_parts*/, const Sort& sort) {
  sort();
}
inline void overlap_sort_with_pooling(CpuContext& /*context*/, double /*bytes*/) {}

}  // namespace cuembed::detail::cpu

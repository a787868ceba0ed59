// Shares consecutive tasks out, so that each thread works through a stretch of its own.
//
// A thread can then prefetch from one task into the next. Threads also stay out of each other's
// pages: if several fault the same huge page in at once, the kernel zeroes a page for each.
#pragma once

#include <atomic>
#include <cstdint>
#include <new>

#include "cuembed/detail/cpu/tuning.hpp"

namespace cuembed::detail::cpu {

class Shares {
 public:
  struct alignas(tuning::cache_line) Share {
    std::atomic<std::int64_t> next;
    std::int64_t end;
  };

  /// `memory` has room for `count` shares.
  Shares(Share* memory, int count, std::int64_t tasks) : shares_(memory), count_(count) {
    for (int i = 0; i < count; ++i) {
      new (memory + i) Share{{tasks * i / count}, tasks * (i + 1) / count};
    }
  }

  /// Calls `f(task)` for the tasks of this share, and then for those that are left of the others.
  template <class F>
  void work_from(std::int64_t own, const F& f) const {
    for (int i = 0; i < count_; ++i) {
      Share& share = shares_[(own + i) % count_];
      // Looking first keeps the line of a finished share from moving between the cores.
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const std::int64_t task = share.next++;
        if (task < share.end) f(task);
      }
    }
  }

 private:
  Share* shares_;
  int count_;
};

}  // namespace cuembed::detail::cpu

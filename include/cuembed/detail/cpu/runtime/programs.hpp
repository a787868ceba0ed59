// Runs a program of engine/programs.hpp.
#pragma once

#include "cuembed/detail/cpu/runtime/row_teams.hpp"
#include "cuembed/detail/cpu/simd/prefetch.hpp"
#include "cuembed/detail/engine/programs.hpp"

namespace cuembed::detail::cpu {

class CpuGrid {
 public:
  explicit CpuGrid(CpuContext& context) : context_(context) {}

  template <class F>
  void for_each(std::int64_t count, const F& f) const {
    context_.run_ranges(count, tuning::task_indices, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t i = begin; i < end; ++i) f(i);
    });
  }

  template <class Holds, class F>
  void for_each_where(std::int64_t count, const Holds& holds, const F& f) const {
    for_each(count, [&](std::int64_t i) {
      if (holds(i)) f(i);
    });
  }

  template <class F>
  void for_each_row(std::int64_t count, std::int64_t width, const F& f) const {
    context_.run_ranges(count, rows_per_task(4 * width), [&](std::int64_t begin, std::int64_t end) {
      with_best_math([&](auto math) {
        math.run([&] {
          for (std::int64_t i = begin; i < end; ++i) f(i, math, OneThread{});
        });
      });
    });
  }

  template <class Cursor, class Locate, class Use>
  void for_each_probe(std::int64_t count, const Locate& locate, const Use& use) const {
    constexpr std::int64_t task_probes = 4096;
    constexpr std::int64_t ahead = 32;
    context_.run_ranges(count, task_probes, [&](std::int64_t begin, std::int64_t end) {
      with_best_math([&](auto math) {
        math.run([&] {
          Cursor cursor;
          decltype(locate(begin, cursor)) ring[ahead];
          for (std::int64_t i = begin; i < end + ahead; ++i) {
            auto& probe = ring[static_cast<std::size_t>(i) % ahead];
            if (i - ahead >= begin) use(i - ahead, probe);
            if (i >= end) continue;
            probe = locate(i, cursor);
            prefetch_line(probe.address);
          }
        });
      });
    });
  }

  /// One thread counts faster than several that need atomics.
  template <class F>
  void tally(std::int64_t count, const F& f) const {
    for (std::int64_t i = 0; i < count; ++i) f(i, AddOne{});
  }

  void sync() const {}

  CUEMBED_HD void report(const Fault& fault) {
    if (atomic_claim(has_fault_, 1) == 0) fault_ = fault;
  }

  void throw_if_faulty() const {
    if (has_fault_ != 0) throw_fault(context_.operation(), fault_);
  }

 private:
  struct AddOne {
    CUEMBED_HD void operator()(std::uint32_t& counter) const { ++counter; }
  };

  CpuContext& context_;
  std::uint32_t has_fault_ = 0;
  Fault fault_;
};

template <class Program>
void run_program(CpuContext& context, std::int64_t /*size*/, const Program& program) {
  CpuGrid grid(context);
  program(grid);
  grid.throw_if_faulty();
}

template <class Program>
void run_phase(CpuContext& context, std::int64_t size, const Program& program) {
  run_program(context, size, program);
}

}  // namespace cuembed::detail::cpu

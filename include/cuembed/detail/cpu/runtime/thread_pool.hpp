// The worker threads that all CPU calls of a process share.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#if !defined(_WIN32)
#include <unistd.h>
#endif

#include "cuembed/detail/cpu/tuning.hpp"

namespace cuembed::detail::cpu {

/// A caller works on its own job and workers join it as they come free, so any number of callers
/// can share the pool and none waits for a worker to turn up.
class ThreadPool {
 public:
  /// Gets the number of a task, and a seat below `threads` that no other thread of the job has.
  /// It must not throw.
  using Task = void (*)(const void* closure, std::int64_t task, int seat);

  /// The pool is never destroyed, so calls work during exit. A forked child has none of the
  /// workers and may have inherited a held lock, so it abandons the pool and makes its own.
  static ThreadPool& shared() {
    static std::atomic<ThreadPool*> current{nullptr};
    ThreadPool* pool = current.load();
    if (pool != nullptr && pool->process_ == process_id()) return *pool;
    auto fresh = std::make_unique<ThreadPool>();
    return current.compare_exchange_strong(pool, fresh.get()) ? *fresh.release() : *pool;
  }

  void run(int threads, std::int64_t tasks, Task task, const void* closure) {
    Job job{task, closure, tasks, threads};
    std::fegetenv(&job.float_environment);
    open(job);
    job.work(0);
    close(job);
    while (job.helpers.load() != 0) std::this_thread::yield();
  }

 private:
  struct Job {
    Task task;
    const void* closure;
    std::int64_t tasks;
    int seats;
    int seats_taken = 1;
    std::atomic<std::int64_t> next{0};
    std::atomic<int> helpers{0};
    // The caller's rounding and flush-to-zero modes, or the bits would depend on the thread.
    std::fenv_t float_environment{};

    void work(int seat) {
      for (std::int64_t i = next++; i < tasks; i = next++) task(closure, i, seat);
    }
  };

  static std::int64_t process_id() {
#if defined(_WIN32)
    return 0;
#else
    return getpid();
#endif
  }

  /// Workers that are awake all come for a job at once. A mutex would put them to sleep in turn.
  class SpinLock {
   public:
    void lock() {
      while (held_.exchange(true, std::memory_order_acquire)) {
        for (int looks = 0; held_.load(std::memory_order_relaxed); ++looks) {
          if (looks > tuning::looks_before_yield) std::this_thread::yield();
        }
      }
    }
    void unlock() { held_.store(false, std::memory_order_release); }

   private:
    std::atomic<bool> held_{false};
  };

  void open(Job& job) {
    {
      const std::lock_guard<SpinLock> lock(jobs_lock_);
      open_jobs_.push_back(&job);
      free_seats_ += job.seats - 1;
      wanted_ = seats_in_progress_ += job.seats - 1;
    }
    hire(job.seats - 1);
    wake_some();
  }

  void close(Job& job) {
    const std::lock_guard<SpinLock> lock(jobs_lock_);
    seats_in_progress_ -= job.seats - 1;
    withdraw(job);
  }

  void withdraw(Job& job) {
    open_jobs_.erase(std::remove(open_jobs_.begin(), open_jobs_.end(), &job), open_jobs_.end());
    free_seats_ -= job.seats - job.seats_taken;
  }

  /// Where one worker sleeps. Workers that shared a mutex would put each other back to sleep.
  struct Bed {
    std::mutex mutex;
    std::condition_variable bell;
    bool is_called = false;
    Bed* next = nullptr;
  };

  void hire(int workers) noexcept {
    if (workers_ >= workers) return;
    const std::lock_guard<std::mutex> lock(hiring_mutex_);
    try {
      for (; workers_ < workers; ++workers_) std::thread([this] { serve(); }).detach();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // The system gives no more threads. Those that we have do the same work.
    }
  }

  /// Waking a thread takes microseconds, so the caller wakes only a few, and those wake more.
  void wake_some() {
    for (int i = 0; i < tuning::wakes_per_thread && sleeping_ > 0; ++i) {
      Bed* bed = nullptr;
      {
        const std::lock_guard<SpinLock> lock(jobs_lock_);
        if (beds_ == nullptr || workers_ - sleeping_ >= wanted_) return;
        bed = std::exchange(beds_, beds_->next);
        --sleeping_;
      }
      {
        const std::lock_guard<std::mutex> lock(bed->mutex);
        bed->is_called = true;
      }
      bed->bell.notify_one();
    }
  }

  /// Returns the job and a seat in it, or null if none is open.
  std::pair<Job*, int> take_seat() {
    if (free_seats_ == 0) return {};
    const std::lock_guard<SpinLock> lock(jobs_lock_);
    if (open_jobs_.empty()) return {};
    Job& job = *open_jobs_.front();
    const int seat = job.seats_taken++;
    ++job.helpers;
    --free_seats_;
    if (job.seats_taken == job.seats) withdraw(job);
    return {&job, seat};
  }

  /// Helps with jobs until none has come for a while.
  void stay_awake() {
    using Clock = std::chrono::steady_clock;
    constexpr std::chrono::microseconds patience(tuning::spin_microseconds);
    for (auto until = Clock::now() + patience; Clock::now() < until;) {
      const auto [job, seat] = take_seat();
      if (job == nullptr) {
        std::this_thread::yield();
        continue;
      }
      std::fesetenv(&job->float_environment);
      job->work(seat);
      --job->helpers;  // the job may be gone after this
      until = Clock::now() + patience;
    }
  }

  void sleep_in(Bed& bed) {
    {
      const std::lock_guard<SpinLock> lock(jobs_lock_);
      if (!open_jobs_.empty()) return;
      bed.next = std::exchange(beds_, &bed);
      ++sleeping_;
    }
    std::unique_lock<std::mutex> lock(bed.mutex);
    bed.bell.wait(lock, [&] { return std::exchange(bed.is_called, false); });
  }

  [[noreturn]] void serve() {
    Bed bed;
    for (;;) {
      stay_awake();
      sleep_in(bed);
      // Even if it is too late for the stage that woke it, since a call's next stage is near.
      wake_some();
    }
  }

  const std::int64_t process_ = process_id();
  SpinLock jobs_lock_;
  std::vector<Job*> open_jobs_;
  /// The sleepers, the latest first.
  Bed* beds_ = nullptr;
  /// The workers that the jobs in progress have seats for, and that many when the last one began.
  int seats_in_progress_ = 0;
  int wanted_ = 0;
  std::atomic<int> sleeping_{0};
  std::atomic<int> workers_{0};
  std::mutex hiring_mutex_;
  // Idle workers read this all the time.
  alignas(tuning::cache_line) std::atomic<int> free_seats_{0};
};

}  // namespace cuembed::detail::cpu

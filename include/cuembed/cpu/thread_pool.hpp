// The worker threads that all CPU calls of a process share.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#if !defined(_WIN32)
#include <unistd.h>
#endif

#include "cuembed/cpu/tuning.hpp"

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

  void open(Job& job) {
    {
      const std::lock_guard<std::mutex> lock(mutex_);
      hire(job.seats - 1);
      open_jobs_.push_back(&job);
      has_open_jobs_ = true;
    }
    for (int seat = 1; seat < job.seats; ++seat) wake_.notify_one();
  }

  void close(Job& job) {
    const std::lock_guard<std::mutex> lock(mutex_);
    withdraw(job);
  }

  void withdraw(Job& job) {
    open_jobs_.erase(std::remove(open_jobs_.begin(), open_jobs_.end(), &job), open_jobs_.end());
    has_open_jobs_ = !open_jobs_.empty();
  }

  void hire(int workers) {
    try {
      for (; workers_ < workers; ++workers_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
      // The system gives no more threads. Those that we have do the same work.
    }
  }

  void stay_awake() const {
    using Clock = std::chrono::steady_clock;
    const auto until = Clock::now() + std::chrono::microseconds(tuning::spin_microseconds);
    while (!has_open_jobs_.load() && Clock::now() < until) std::this_thread::yield();
  }

  [[noreturn]] void serve() {
    for (;;) {
      stay_awake();
      std::unique_lock<std::mutex> lock(mutex_);
      wake_.wait(lock, [this] { return !open_jobs_.empty(); });
      Job& job = *open_jobs_.front();
      const int seat = job.seats_taken++;
      if (job.seats_taken == job.seats) withdraw(job);
      ++job.helpers;
      lock.unlock();

      std::fesetenv(&job.float_environment);
      job.work(seat);
      --job.helpers;  // the job may be gone after this
    }
  }

  const std::int64_t process_ = process_id();
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<Job*> open_jobs_;
  std::atomic<bool> has_open_jobs_{false};
  int workers_ = 0;
};

}  // namespace cuembed::detail::cpu

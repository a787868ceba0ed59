// The worker threads that all CPU calls of a process share.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "cuembed/detail/cpu/runtime/process.hpp"
#include "cuembed/detail/cpu/tuning.hpp"

namespace cuembed::detail::cpu {

/// A caller works on its own job and workers join it as they come free, so any number of callers
/// can share the pool and none waits for a worker to turn up.
class ThreadPool {
 public:
  /// Gets the number of a task, and the index of the thread that runs it: 0 for the caller, and
  /// below `threads` for each worker. It must not throw.
  using Task = void (*)(const void* closure, std::int64_t task, int thread);

  static ThreadPool& shared() { return process_singleton<ThreadPool>(); }

  void run(int threads, std::int64_t tasks, Task task, const void* closure) {
    Job job{task, closure, tasks, threads};
    std::fegetenv(&job.float_environment);
    submit(job);
    job.work(0);
    finish(job);
    while (job.active_workers.load() != 0) std::this_thread::yield();
  }

 private:
  struct Job {
    Task task;
    const void* closure;
    std::int64_t tasks;
    int threads;
    int threads_joined = 1;
    std::atomic<std::int64_t> next{0};
    std::atomic<int> active_workers{0};
    // The caller's rounding and flush-to-zero modes, or the bits would depend on the thread.
    std::fenv_t float_environment{};

    void work(int thread) {
      for (std::int64_t i = next++; i < tasks; i = next++) task(closure, i, thread);
    }
  };

  /// All spinning workers reach for a new job at once. A mutex would put them to sleep in turn.
  class SpinLock {
   public:
    void lock() {
      while (held_.exchange(true, std::memory_order_acquire)) {
        for (int spins = 0; held_.load(std::memory_order_relaxed); ++spins) {
          if (spins > tuning::spins_before_yield) std::this_thread::yield();
        }
      }
    }
    void unlock() { held_.store(false, std::memory_order_release); }

   private:
    std::atomic<bool> held_{false};
  };

  void submit(Job& job) {
    {
      const std::lock_guard<SpinLock> lock(jobs_lock_);
      queue_.push_back(&job);
      missing_workers_ += job.threads - 1;
      wake_target_ = requested_workers_ += job.threads - 1;
    }
    start_workers(job.threads - 1);
    wake_some();
  }

  void finish(Job& job) {
    const std::lock_guard<SpinLock> lock(jobs_lock_);
    requested_workers_ -= job.threads - 1;
    remove_from_queue(job);
  }

  void remove_from_queue(Job& job) {
    queue_.erase(std::remove(queue_.begin(), queue_.end(), &job), queue_.end());
    missing_workers_ -= job.threads - job.threads_joined;
  }

  /// What one worker sleeps on. Workers that shared a mutex would put each other back to sleep.
  struct Sleeper {
    std::mutex mutex;
    std::condition_variable condition;
    bool is_woken = false;
    Sleeper* next = nullptr;
  };

  void start_workers(int workers) noexcept {
    if (workers_ >= workers) return;
    const std::lock_guard<std::mutex> lock(start_mutex_);
    try {
      for (; workers_ < workers; ++workers_) std::thread([this] { worker_loop(); }).detach();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // The system gives no more threads. Those that we have do the same work.
    }
  }

  /// Waking a thread takes microseconds, so the caller wakes only a few, and those wake more.
  void wake_some() {
    for (int i = 0; i < tuning::wakes_per_thread && sleeping_ > 0; ++i) {
      Sleeper* sleeper = nullptr;
      {
        const std::lock_guard<SpinLock> lock(jobs_lock_);
        if (sleepers_ == nullptr || workers_ - sleeping_ >= wake_target_) return;
        sleeper = std::exchange(sleepers_, sleepers_->next);
        --sleeping_;
      }
      {
        const std::lock_guard<std::mutex> lock(sleeper->mutex);
        sleeper->is_woken = true;
      }
      sleeper->condition.notify_one();
    }
  }

  /// Returns the oldest job that needs a worker, and this worker's thread index in it; or a null
  /// job.
  std::pair<Job*, int> join_job() {
    if (missing_workers_ == 0) return {};
    const std::lock_guard<SpinLock> lock(jobs_lock_);
    if (queue_.empty()) return {};
    Job& job = *queue_.front();
    const int thread = job.threads_joined++;
    ++job.active_workers;
    --missing_workers_;
    if (job.threads_joined == job.threads) remove_from_queue(job);
    return {&job, thread};
  }

  /// Works on jobs, and spins between them, until none has come for a while.
  void work_and_spin() {
    using Clock = std::chrono::steady_clock;
    constexpr std::chrono::microseconds spin_time(tuning::spin_microseconds);
    constexpr std::chrono::microseconds busy_time(tuning::busy_microseconds);
    for (auto idle_since = Clock::now(); Clock::now() - idle_since < spin_time;) {
      const auto [job, thread] = join_job();
      if (job == nullptr) {
        if (Clock::now() - idle_since > busy_time) std::this_thread::yield();
        continue;
      }
      std::fesetenv(&job->float_environment);
      job->work(thread);
      --job->active_workers;  // the job may be gone after this
      idle_since = Clock::now();
    }
  }

  void sleep(Sleeper& sleeper) {
    {
      const std::lock_guard<SpinLock> lock(jobs_lock_);
      if (!queue_.empty()) return;
      sleeper.next = std::exchange(sleepers_, &sleeper);
      ++sleeping_;
    }
    std::unique_lock<std::mutex> lock(sleeper.mutex);
    sleeper.condition.wait(lock, [&] { return std::exchange(sleeper.is_woken, false); });
  }

  [[noreturn]] void worker_loop() {
    Sleeper sleeper;
    for (;;) {
      work_and_spin();
      sleep(sleeper);
      // It wakes others even if the job that woke it has ended, since a call's next job usually
      // follows at once.
      wake_some();
    }
  }

  SpinLock jobs_lock_;
  /// The jobs that still need workers.
  std::vector<Job*> queue_;
  /// A stack of the sleeping workers.
  Sleeper* sleepers_ = nullptr;
  /// The workers that the running jobs have asked for, and that count when the latest job began,
  /// which is how many to wake.
  int requested_workers_ = 0;
  int wake_target_ = 0;
  std::atomic<int> sleeping_{0};
  std::atomic<int> workers_{0};
  std::mutex start_mutex_;
  // The workers that queued jobs still need. Spinning workers poll it, so it has a cache line of
  // its own.
  alignas(tuning::cache_line) std::atomic<int> missing_workers_{0};
};

}  // namespace cuembed::detail::cpu

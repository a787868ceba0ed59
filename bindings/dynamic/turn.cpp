#include "dynamic/turn.hpp"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "cuembed/detail/cpu/runtime/process.hpp"
#include "dynamic/table.hpp"

namespace cuembed::python {

/// Its mutex also guards every table's `TurnHolder`.
struct TurnQueue {
  std::mutex mutex;
  std::condition_variable has_moved;
  std::vector<Turn*> waiting;
  /// The thread of each turn that has begun.
  std::vector<std::thread::id> holding;
};

template <class F>
void Turn::for_each_holder(const F& f) const {
  for (const detail::DynamicMember& member : *members_) {
    if (needs_turns(member)) f(shared(member).turn);
  }
}

Turn::Turn(detail::DynamicMembers members)
    : members_(std::move(members)), queue_(detail::cpu::process_singleton<TurnQueue>()) {
  {
    const std::lock_guard<std::mutex> lock(queue_.mutex);
    for_each_holder([&](const TurnHolder& holder) {
      if (holder.depth == 0 || holder.queue == &queue_) return;
      throw std::runtime_error(
          "this process was forked while a dynamic table was in use, so its copy may be half "
          "updated; leave the table idle for the fork");
    });
    if (try_to_begin()) return;
    queue_.waiting.push_back(this);
  }
  const nb::gil_scoped_release released;
  std::unique_lock<std::mutex> lock(queue_.mutex);
  queue_.has_moved.wait(lock, [&] { return has_begun_; });
}

Turn::~Turn() {
  const std::lock_guard<std::mutex> lock(queue_.mutex);
  for_each_holder([](TurnHolder& holder) { --holder.depth; });
  queue_.holding.erase(std::find(queue_.holding.begin(), queue_.holding.end(), thread_));
  std::vector<Turn*>& waiting = queue_.waiting;
  if (waiting.empty()) return;
  for (auto next = waiting.begin(); next != waiting.end();) {
    next = (*next)->try_to_begin() ? waiting.erase(next) : next + 1;
  }
  queue_.has_moved.notify_all();
}

bool Turn::shares_a_table_with(const Turn& other) const {
  std::vector<const TurnHolder*> own;
  for_each_holder([&](const TurnHolder& holder) { own.push_back(&holder); });
  std::sort(own.begin(), own.end());
  bool shares = false;
  other.for_each_holder([&](const TurnHolder& holder) {
    shares = shares || std::binary_search(own.begin(), own.end(), &holder);
  });
  return shares;
}

bool Turn::try_to_begin() {
  bool is_free = true;
  for_each_holder([&](const TurnHolder& holder) {
    is_free = is_free && (holder.depth == 0 || holder.thread == thread_);
  });
  if (!is_free) return false;
  // A thread that has a turn already goes first, since the others may be waiting for it.
  if (std::count(queue_.holding.begin(), queue_.holding.end(), thread_) == 0) {
    const auto end = std::find(queue_.waiting.begin(), queue_.waiting.end(), this);
    const auto is_in_the_way = [&](const Turn* other) { return shares_a_table_with(*other); };
    if (std::any_of(queue_.waiting.begin(), end, is_in_the_way)) return false;
  }
  queue_.holding.push_back(thread_);
  for_each_holder([&](TurnHolder& holder) { holder = {holder.depth + 1, thread_, &queue_}; });
  has_begun_ = true;
  return true;
}

}  // namespace cuembed::python

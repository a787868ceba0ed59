// Makes threads take turns on dynamic tables, in the order in which they came.
#pragma once

#include <thread>

#include "cuembed/detail/tables/tables.hpp"

namespace cuembed::python {

struct TurnQueue;

/// Whose turn it is on one table.
struct TurnHolder {
  /// How many turns that thread has on it.
  int depth = 0;
  std::thread::id thread;
  /// That of the holder's process. A forked child has another.
  const TurnQueue* queue = nullptr;
};

/// While it lives, this thread has the tables to itself. It gets them all at once, so sets in
/// different orders cannot deadlock, and it may take further turns on them. A plain mutex would let
/// a training loop take a table back before a waiting server had woken.
class Turn {
 public:
  /// Needs the GIL, which it releases while it waits.
  explicit Turn(detail::DynamicMembers members);
  ~Turn();
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;

 private:
  template <class F>
  void for_each_holder(const F& f) const;
  bool shares_a_table_with(const Turn& other) const;
  /// Takes the tables, unless another thread has one, or an earlier turn waits for one.
  bool try_to_begin();

  detail::DynamicMembers members_;
  TurnQueue& queue_;
  std::thread::id thread_ = std::this_thread::get_id();
  bool has_begun_ = false;
};

}  // namespace cuembed::python

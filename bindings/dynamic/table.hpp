// A `DynamicTable` as Python holds it, and the lease that every call takes on one.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "cuembed/detail/tables/tables.hpp"
#include "dynamic/turn.hpp"
#include "runtime/call.hpp"

namespace cuembed::python {

/// The calls that may have admitted ids, but whose `Demand` the host has not yet seen.
class QueuedCalls {
 public:
  /// A call of `entries` in all, of which at most `own` are for this table.
  void add(std::int64_t entries, std::int64_t own) {
    entries_ += static_cast<std::uint32_t>(entries);
    calls_.push_back({entries_, own});
    own_ += own;
  }

  bool are_all_seen(detail::Demand demand) const { return demand.entries_seen == entries_; }

  /// The most ids that they can add to `demand`.
  std::int64_t most_after(detail::Demand demand) {
    // These are differences, since the counts wrap around.
    while (!calls_.empty() && entries_ - calls_.front().end >= entries_ - demand.entries_seen) {
      own_ -= calls_.front().own;
      calls_.pop_front();
    }
    return own_;
  }

  /// For when the device has done all that it was given.
  void start_from(detail::Demand demand) {
    *this = {};
    entries_ = demand.entries_seen;
  }

 private:
  struct Queued {
    /// `DynamicCounters::entries_seen` after the call.
    std::uint32_t end;
    std::int64_t own;
  };

  std::deque<Queued> calls_;
  std::uint32_t entries_ = 0;
  std::int64_t own_ = 0;
};

/// Every `detail::Dynamic` that the bindings see is one of these. The GIL guards its own fields.
struct SharedDynamic : detail::Dynamic {
  /// `example` is an array on the table's device.
  static std::shared_ptr<SharedDynamic> make(DeviceId device, nb::handle example);

  /// Call this for anything that may change which ids it has.
  void forget_listing() { listing.reset(); }

  DeviceId device;
  nb::object example;
  TurnHolder turn;
  std::optional<gpu::Event> last_use;
  /// The captured calls whose graphs are still alive.
  int graph_calls = 0;
  /// Whether a replay, which the host never sees, may have changed it since the last wait.
  bool may_have_replayed = false;
  QueuedCalls queued;
  /// Set once there was no memory for more rows than it needed.
  bool is_short_of_memory = false;
  /// Set once its Python table has moved to other memory. Its optimizers' state can still be read.
  bool is_abandoned = false;
  /// The optimizers that are gone, but whose state it still carries.
  std::vector<const void*> orphans;
  /// These count the writes to its rows, and the calls that took rows away on purpose.
  std::int64_t version = 0;
  std::int64_t turnover = 0;
  /// Python keeps the sorted ids here.
  nb::object listing;
};

inline SharedDynamic& shared(const detail::DynamicMember& member) {
  return static_cast<SharedDynamic&>(*member.table);
}

/// A map for rows that lie elsewhere never changes, so any number of threads may read it at once.
inline bool needs_turns(const detail::DynamicMember& member) { return member.table->has_rows(); }

struct BoundDynamic {
  /// The array that gives a call on the table its device.
  Argument primary() const { return {table->example, "the table"}; }

  std::shared_ptr<SharedDynamic> table;
  bool is_frozen = false;
};

/// Until `call` ends, it has these tables to itself: other threads wait, and later calls on other
/// streams are ordered after it. `members` may be null.
void lease_dynamic(Call& call, const detail::DynamicMembers& members);
void lease_dynamic(Call& call, const BoundDynamic& bound);

/// Whether a CUDA graph has the table's addresses.
bool is_held_by_graph(const SharedDynamic& table);

/// Refuses a table that `is_abandoned`, whose rows are stale and whose updates would be lost.
void check_not_abandoned(const Call& call, const detail::Dynamic& table);

/// While it lives, a table carries an optimizer's state.
class StateOwner {
 public:
  StateOwner(const detail::DynamicMember& member, const void* optimizer);
  ~StateOwner();
  StateOwner(const StateOwner&) = delete;
  StateOwner& operator=(const StateOwner&) = delete;

 private:
  detail::DynamicMember member_;
  const void* optimizer_;
};

}  // namespace cuembed::python

// A `CachedTable` as Python holds it.
#pragma once

#include <memory>
#include <mutex>

#include "cuembed/cached_table.hpp"
#include "cuembed/detail/optim/registry.hpp"
#include "runtime/arguments.hpp"
#include "runtime/persistent_arrays.hpp"
#include "tables/coherence.hpp"

namespace cuembed::python {

/// One optimizer's state for one cached table.
struct CarriedState {
  detail::StateShape shape;
  Array host;
  /// `host`, at its address on the cache's device.
  float* floats = nullptr;
  gpu::Pinned pinned;
  Array storage;
  PersistentArrays persistent;
  bool is_in_graph = false;
};

class BoundCache {
 public:
  /// `call` must be on the cache's device. `rows` describes the memory of `table`.
  BoundCache(Call& call, Array table, detail::Table rows, const Framework& framework,
             std::int64_t cache_rows);
  ~BoundCache() { forget_cache(*this); }
  BoundCache(const BoundCache&) = delete;
  BoundCache& operator=(const BoundCache&) = delete;

  /// While it lives, a call has the cache to itself: other threads wait, and later calls on other
  /// streams are ordered after this one.
  class Lease {
   public:
    Lease(BoundCache& cache, Call& call);
    ~Lease();
    Lease(Lease&&) = default;

    /// Makes the cache's next user wait for `stream`, and not for the call's own.
    void continue_on(gpu::Stream stream) { stream_ = stream; }

   private:
    BoundCache& cache_;
    std::unique_lock<std::recursive_mutex> lock_;
    std::optional<gpu::Stream> stream_;
  };

  const Array& table() const { return table_; }
  detail::Region memory() const { return memory_; }
  /// Counts the writes to the table, as a tensor's version does.
  std::int64_t version() const { return version_; }
  /// The array that gives a call on the cache its device.
  Argument primary() const { return {storage_.object(), "the cache"}; }
  /// Whether it has ever been captured. Replays are not ordered after the background stream.
  bool is_in_graph() const { return is_in_graph_; }
  const std::shared_ptr<detail::Cache>& cache() const { return cache_; }

  void check_device(const Call& call) const;
  /// `host` is the table's initial state, in host memory. Returns null if the rule keeps none.
  std::shared_ptr<CarriedState> make_state(Call& call, const detail::BuiltInRule& rule,
                                           Array host) const;
  /// Makes `state`, which is null for a rule without any, the one that travels with the rows.
  void carry(Call& call, const std::shared_ptr<CarriedState>& state);
  /// Call this after an update.
  void mark_written();
  void count_write() { ++version_; }
  void mark_clean() { unflushed_updates_ = 0; }
  void mark_shared() { is_shared_ = true; }

  /// Writes back what has changed and, with `empties`, forgets all rows. It waits, on a stream of
  /// its own, and raises no earlier call's fault. It costs nothing if there is nothing to do.
  void sync_host(bool empties);
  /// Calls `sync_caches` for the other caches over the same host memory.
  void sync_other_caches(Access access) const {
    if (is_shared_) sync_caches(memory(), access, this);
  }
  /// Writes back what has changed, and waits for all its work.
  void close();

 private:
  bool is_unmoved() const;
  /// Whether this process may use the cache, which is not so in every forked child.
  bool adopt_after_fork(bool is_idle);
  void write_back(bool empties);

  Array table_;
  /// `table_` as it was when it was imported. For a quantized table, that is bytes.
  OutMatrix matrix_;
  detail::Region memory_;
  Framework framework_;
  DeviceId device_;
  gpu::Pinned pinned_;
  Array storage_;
  PersistentArrays persistent_;
  std::shared_ptr<detail::Cache> cache_;
  std::shared_ptr<CarriedState> state_;
  std::recursive_mutex mutex_;
  std::optional<gpu::Event> last_use_;
  bool is_in_graph_ = false;
  bool is_shared_ = false;
  bool may_hold_rows_ = false;
  bool was_updated_ = false;
  /// Replays of a graph are not counted here, so a captured cache always counts as changed.
  std::int64_t unflushed_updates_ = 0;
  std::int64_t version_ = 0;
  std::int64_t process_;
};

}  // namespace cuembed::python

// A `CachedTable` as Python holds it.
#pragma once

#include <memory>
#include <mutex>
#include <variant>

#include "arguments.hpp"
#include "cuembed/cached_table.hpp"
#include "resident.hpp"
#include "rule.hpp"

namespace cuembed::python {

using AnyCachedTable = std::variant<CachedTable<float>, CachedTable<double>, CachedTable<float16>,
                                    CachedTable<bfloat16>>;

/// One optimizer's state for one cached table.
struct CarriedState {
  Rule rule;
  Array host;
  gpu::Pinned pinned;
  Array storage;
  Resident resident;
  bool is_in_graph = false;
};

class BoundCache {
 public:
  /// `call` is on the cache's device.
  BoundCache(Call& call, Array table, const Framework& framework, std::int64_t cache_rows);

  /// Gives a call the cache to itself, against other threads and streams, while it lives.
  class Lease {
   public:
    Lease(BoundCache& cache, Call& call);
    ~Lease();
    Lease(Lease&&) = default;

    /// The cache's work goes on, on that stream.
    void continue_on(gpu::Stream stream) { stream_ = stream; }

   private:
    BoundCache& cache_;
    std::unique_lock<std::recursive_mutex> lock_;
    std::optional<gpu::Stream> stream_;
  };

  const Array& table() const { return table_; }
  /// What leads a call that has no other array.
  Argument leader() const { return {storage_.object(), "the cache"}; }
  /// Whether it has ever been captured. Replays are not ordered after work that is left aside.
  bool is_in_graph() const { return is_in_graph_; }

  /// Calls `f` with the `CachedTable<T>`.
  template <class F>
  auto visit(const F& f) const {
    return std::visit(f, *typed_);
  }

  template <class T>
  const CachedTable<T>& as() const {
    return std::get<CachedTable<T>>(*typed_);
  }

  void check_place(const Call& call) const;
  /// `host` is zeros on the CPU.
  std::shared_ptr<CarriedState> make_state(Call& call, const Rule& rule, Array host) const;
  /// Makes `state`, which is null for a rule without any, the one that travels with the rows.
  void carry(Call& call, const std::shared_ptr<CarriedState>& state);
  void mark_written();
  void mark_clean() { has_changes_ = false; }
  /// Writes back what has changed, on a stream of its own, and waits for all its work.
  void close();

 private:
  bool is_unmoved() const;
  void check_inherited(const Call& call, bool is_free);

  Array table_;
  OutMatrix matrix_;
  Framework framework_;
  Place place_;
  gpu::Pinned pinned_;
  Array storage_;
  Resident resident_;
  std::unique_ptr<AnyCachedTable> typed_;
  std::shared_ptr<CarriedState> state_;
  std::recursive_mutex turn_;
  std::optional<gpu::Mark> last_use_;
  bool is_in_graph_ = false;
  bool was_written_ = false;
  /// Since the last flush. Only kept for a fork, so a graph's replays do not count.
  bool has_changes_ = false;
  std::int64_t process_;
};

}  // namespace cuembed::python

// When and by how much Python's dynamic tables grow.
//
// The host knows a table's size as of some earlier call, and how many entries it has queued since.
// While those cannot pass the capacity, a lookup is only queued. Otherwise the host waits until the
// device has counted the new ids, which comes before the pooling and the sort, so the device stays
// busy. If there was no room, nothing was admitted: the tables grow, and the lookup is repeated.
#pragma once

#include <functional>

#include "dynamic/table.hpp"
#include "tables/call_tables.hpp"

namespace cuembed::python {

/// Runs `allocate()`, which throws `std::bad_alloc` if there is no memory. It is then tried again
/// once the framework has given back what it only caches. `what` names the memory in the error.
void allocate_for(Call& call, const SharedDynamic& table, const std::string& what,
                  const std::function<void()>& allocate);

/// Gives the table at least this capacity.
void reserve_rows(Call& call, SharedDynamic& table, std::int64_t rows);

/// What the host knows of how many ids a call names.
struct EntryCounts {
  std::int64_t all;
  /// For each feature of a set. If this is empty, any table may get all the entries.
  std::vector<std::int64_t> of_features{};
  /// Whether more batches of this size are likely to follow.
  bool repeats = false;
};

/// Calls `attempt()`, which admits the entries' ids, until they have found room.
void admit_with_room(Call& call, CallTables& held, const EntryCounts& entries,
                     const std::function<void()>& attempt);

}  // namespace cuembed::python

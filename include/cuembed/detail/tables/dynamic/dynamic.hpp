// What the host knows of a dynamic table. Unlike any other table, it owns its memory.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cuembed/detail/base/growing_memory.hpp"
#include "cuembed/detail/engine/transposed.hpp"
#include "cuembed/detail/tables/dynamic/view.hpp"

namespace cuembed {

struct DynamicOptions {
  /// A new id's row depends on these three and on the id, as in init.hpp.
  init::Distribution init{init::Distribution::Kind::uniform, -0.05, 0.1};
  std::uint64_t seed = 0;
  std::string name{};
  /// An id gets a row once this many steps have named it: 1 to 255.
  std::int64_t admit_after = 1;
  /// How many counters of 4 bytes count those steps. By default there are 2^22, or 4 for each of
  /// `max_rows` if that is more.
  std::optional<std::int64_t> admission_counters{};
  /// With this, the table sets all these rows aside at once, and new ids evict old ones.
  std::optional<std::int64_t> max_rows{};
  Evict evict = Evict::lru;
};

struct DynamicStats {
  std::int64_t rows;
  std::int64_t capacity;
  /// These count ids since the table was made. `rejected` are those that found no room, once for
  /// each lookup that named them.
  std::int64_t admitted;
  std::int64_t evicted;
  std::int64_t removed;
  std::int64_t rejected;
  /// The memory of the rows; of all optimizers' state; of the map, with what eviction remembers;
  /// and of admission's counters.
  std::int64_t row_bytes;
  std::int64_t state_bytes;
  std::int64_t map_bytes;
  std::int64_t admission_bytes;
};

namespace detail {

/// Row numbers are int32, and a few negative ones have meanings of their own.
inline constexpr std::int64_t most_dynamic_rows = INT32_MAX;

struct CarriedArrays {
  GrowingState described;
  std::unique_ptr<GrowingMemory> planes;
  std::unique_ptr<GrowingMemory> rows;
};

struct Dynamic {
  DynamicView view;
  /// Where kernels read the view. This address never changes.
  DynamicView* on_device = nullptr;
  bool on_gpu = false;
  /// No other table of this process has this number.
  std::uint64_t serial = 0;
  /// It is raised whenever the rows move, or their capacity changes.
  std::uint64_t layout = 0;

  std::shared_ptr<std::uint64_t> demand;
  std::unique_ptr<GrowingMemory> rows;
  std::unique_ptr<GrowingMemory> records;
  std::unique_ptr<GrowingMemory> buckets;
  std::vector<CarriedArrays> states;
  std::unique_ptr<GrowingMemory> state_list;
  /// All that never grows. It is freed first, which on a GPU waits for the kernels that use the
  /// rest.
  std::unique_ptr<GrowingMemory> fixed;

  std::int64_t capacity() const { return view.rows.rows; }
  bool has_rows() const { return view.rows.width > 0; }
  Demand last_demand() const { return Demand::from(load_relaxed(*demand)); }

  const GrowingState* state_of(const void* optimizer) const {
    for (const CarriedArrays& state : states) {
      if (state.described.owner == optimizer) return &state.described;
    }
    return nullptr;
  }
};

/// A dynamic table among the tables of a call.
struct DynamicMember {
  std::shared_ptr<Dynamic> table;
  /// Its index among those tables.
  int number;
  bool is_frozen;
};

}  // namespace detail
}  // namespace cuembed

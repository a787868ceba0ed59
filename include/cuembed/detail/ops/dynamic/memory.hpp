// Makes a dynamic table, and everything that changes its memory. These calls wait for the device.
#pragma once

#include <algorithm>
#include <atomic>
#include <random>
#include <utility>

#include "cuembed/detail/cpu/runtime/growing_memory.hpp"
#include "cuembed/detail/ops/dynamic/declarations.hpp"
#include "cuembed/detail/ops/dynamic/resolve.hpp"
#include "cuembed/detail/ops/fill.hpp"
#include "cuembed/detail/tables/dynamic/edits.hpp"

#if defined(__CUDACC__)
#include "cuembed/detail/cuda/runtime/growing_memory.cuh"
#endif

namespace cuembed::detail {

template <class Device>
Context<Device> context_of(const Device& device, const Dynamic& table) {
  check_device(Operation::dynamic_table, "the table is", table.on_gpu, Context<Device>::on_gpu);
  return Context<Device>(device, Operation::dynamic_table);
}

/// Points the view at the table's memory as it is now, and gives it to the kernels.
template <class Ctx>
void upload_view(Ctx& context, Dynamic& table) {
  DynamicView& view = table.view;
  view.rows.data = table.rows->data();
  view.records = static_cast<RowRecord*>(table.records->data());
  std::vector<GrowingState> states;
  for (CarriedArrays& state : table.states) {
    state.described.view.planes = static_cast<float*>(state.planes->data());
    state.described.view.rows = static_cast<float*>(state.rows->data());
    states.push_back(state.described);
  }
  auto* const list = static_cast<GrowingState*>(table.state_list->data());
  view.states = list;
  view.state_count = static_cast<int>(states.size());
  upload(context, states, list);
  for_each(context, 1, SetValue<DynamicView>{table.on_device, view});
  wait_for(context);
}

/// Several blocks of memory that grow together, or not at all.
class Growth {
 public:
  template <class Ctx>
  void add(Ctx& context, std::unique_ptr<GrowingMemory>& memory, std::int64_t bytes) {
    grown_.emplace_back(&memory, memory ? memory->bytes() : 0);
    grow(context, memory, static_cast<std::size_t>(bytes));
  }

  template <class Ctx>
  void add(Ctx& context, CarriedArrays& state, std::int64_t rows) {
    const GrowingState& own = state.described;
    add(context, state.planes, rows * own.view.row_floats * std::int64_t{sizeof(float)});
    add(context, state.rows, own.shape.has_row_state ? rows * std::int64_t{sizeof(float)} : 0);
  }

  void undo() const {
    for (const auto& [memory, bytes] : grown_) {
      if (*memory) (*memory)->shrink(bytes);
    }
  }

 private:
  std::vector<std::pair<std::unique_ptr<GrowingMemory>*, std::size_t>> grown_;
};

template <class Ctx>
void set_capacity(Ctx& context, Dynamic& table, std::int64_t capacity) {
  DynamicView& view = table.view;
  const std::int64_t row_bytes = view.rows.width * size_of(view.rows.dtype);
  // No device has this much, and the sizes below could overflow.
  if (static_cast<double>(capacity) * static_cast<double>(row_bytes) > 0x1p56)
    throw std::bad_alloc();
  IdMap map{nullptr, IdMap::buckets_for(capacity), view.map.salt};
  std::unique_ptr<GrowingMemory> buckets;
  Growth growth;
  wait_for(context);
  ++table.layout;
  try {
    growth.add(context, table.rows, capacity * row_bytes);
    for (CarriedArrays& state : table.states) growth.add(context, state, capacity);
    growth.add(context, table.records, capacity * std::int64_t{sizeof(RowRecord)});
    grow(context, buckets, map.bucket_count * sizeof(IdBucket));
  } catch (...) {
    // What grew first may have moved.
    growth.undo();
    if (table.buckets) upload_view(context, table);
    throw;
  }
  map.buckets = static_cast<IdBucket*>(buckets->data());
  const Rehash rehash{view.map, map};
  run_phase(context, rehash.size(), rehash);
  view.map = map;
  view.rows.rows = capacity;
  upload_view(context, table);
  table.buckets = std::move(buckets);
}

inline void check_options(std::int64_t width, DType dtype, const DynamicOptions& options) {
  constexpr Operation operation = Operation::dynamic_table;
  const auto check = [](const char* name, std::int64_t value, std::int64_t least,
                        std::int64_t most) {
    require(value >= least && value <= most, operation, name, " is ", value, ", expected ", least,
            " to ", most);
  };
  check("width", width, 0, 1 << 30);
  check("admit_after", options.admit_after, 1, AdmissionCounts::most_count);
  check("admission_counters", options.admission_counters.value_or(1), 1, INT32_MAX);
  check("max_rows", options.max_rows.value_or(1), 1, most_dynamic_rows);
  require(options.evict <= Evict::lfu, operation, "evict is unknown, expected lru or lfu");
  check_distribution(operation, options.init, dtype);
}

inline std::uint64_t next_serial() {
  static std::atomic<std::uint64_t> last{0};
  return ++last;
}

template <class Device>
void run_make_dynamic(const Device& device, Dynamic& table, std::int64_t width, DType dtype,
                      const DynamicOptions& options) {
  constexpr std::int64_t first_capacity = 256;
  check_options(width, dtype, options);
  table.on_gpu = Context<Device>::on_gpu;
  table.serial = next_serial();
  auto context = context_of(device, table);
  DynamicView& view = table.view;
  const std::int64_t runs = ceil_div<std::int64_t>(options.max_rows.value_or(0), 32);
  const std::int64_t default_cells =
      std::clamp<std::int64_t>(4 * options.max_rows.value_or(0), 1 << 22, INT32_MAX);
  const std::int64_t cells =
      options.admit_after > 1 ? options.admission_counters.value_or(default_cells) : 0;
  const auto lay_out = [&](void* memory) {
    Arena arena(memory);
    table.on_device = arena.take<DynamicView>(1);
    view.counters = arena.take<DynamicCounters>(1);
    view.admission = {arena.take<std::uint32_t>(cells), static_cast<std::uint32_t>(cells),
                      static_cast<std::uint32_t>(options.admit_after)};
    view.usage = runs > 0 ? arena.take<std::uint64_t>(32 * runs) : nullptr;
    return arena.bytes_needed();
  };
  grow(context, table.fixed, lay_out(nullptr));
  lay_out(table.fixed->data());
  grow(context, table.state_list, 0);
  table.demand = make_shared_word(context);
  view.demand = table.demand.get();
  view.rows = {nullptr, dtype, 0, width, width};
  view.map.salt = scramble(std::random_device()());
  view.evict = options.evict;
  if (runs > 0) view.sample_step = static_cast<std::uint32_t>(golden_step(runs));
  view.initial = InitialRows(options.init, options.seed, options.name);
  for_each(context, 1, SetValue<DynamicCounters>{view.counters, {}});
  // Very wide rows start with fewer.
  const std::int64_t few =
      std::clamp<std::int64_t>((1 << 18) / std::max<std::int64_t>(width, 1), 1, first_capacity);
  set_capacity(context, table, options.max_rows.value_or(few));
}

template <class Device>
void run_reserve(const Device& device, Dynamic& table, std::int64_t rows) {
  constexpr Operation operation = Operation::dynamic_table;
  auto context = context_of(device, table);
  require(rows >= 0 && rows <= most_dynamic_rows, operation, "a table has 0 to 2^31 - 1 rows, but ",
          rows, " were asked for");
  if (rows <= table.capacity()) return;
  require(!table.view.evicts(), operation, rows, " rows were asked for, but max_rows is ",
          table.capacity());
  set_capacity(context, table, rows);
}

template <class Device>
void run_set_initial_key(const Device& device, Dynamic& table, std::uint64_t key) {
  auto context = context_of(device, table);
  table.view.initial.set_key(key);
  upload_view(context, table);
}

template <class Device>
void run_drop_state(const Device& device, Dynamic& table, const void* optimizer) {
  auto context = context_of(device, table);
  const auto found = std::find_if(table.states.begin(), table.states.end(), [&](const auto& state) {
    return state.described.owner == optimizer;
  });
  if (found == table.states.end()) return;
  const CarriedArrays dropped = std::move(*found);
  table.states.erase(found);
  upload_view(context, table);
}

template <class Device>
void run_carry_state(const Device& device, Dynamic& table, const void* optimizer, StateShape shape,
                     const std::vector<StateArray>& arrays) {
  constexpr Operation operation = Operation::dynamic_table;
  require(optimizer != nullptr, operation, "the optimizer's step_count is null");
  require(shape.planes <= GrowingState::most_planes, operation, "a rule may keep up to ",
          GrowingState::most_planes, " numbers for each element, but this one keeps ",
          shape.planes);
  run_drop_state(device, table, optimizer);
  if (shape.arrays() == 0) return;
  auto context = context_of(device, table);
  const std::int64_t width = table.view.rows.width;
  CarriedArrays state{{optimizer, {nullptr, width, nullptr, shape.planes * width}, shape}, {}, {}};
  for (int i = 0; i < shape.arrays(); ++i) {
    (i < shape.planes ? state.described.initial_planes[i] : state.described.initial_row_state) =
        static_cast<float>(arrays[i].initial_value);
  }
  Growth().add(context, state, table.capacity());
  table.states.reserve(table.states.size() + 1);
  grow(context, table.state_list, (table.states.size() + 1) * sizeof(GrowingState));
  table.states.push_back(std::move(state));
  upload_view(context, table);
  run_phase(context, table.capacity(), ResetState{table.on_device, table.view.state_count - 1});
}

}  // namespace cuembed::detail

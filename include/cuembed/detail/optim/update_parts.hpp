// The tables of an update as the parts of one piece of work. See engine/parts.hpp.
#pragma once

#include "cuembed/detail/optim/update_rows.hpp"
#include "cuembed/detail/tables/stored_grads.hpp"

namespace cuembed::detail {

template <class Source, class Rule>
struct UpdateParts {
  using G = typename Source::Element;
  using Sink = UpdateRows<G, Rule>;

  Update<Rule> update;
  TablesView tables;
  StateSize state_size;
  TransposedView transposed;
  /// With caches, this is not 0 if some row of the batch is in none.
  const std::uint32_t* has_misses;
  /// The output gradient, which all tables read.
  Source source;
  /// In `apply` on a set, each table reads its own stored gradient instead.
  const StoredPart* stored;

  bool has_row_state() const { return update.rule.shape.has_row_state; }

  CUEMBED_HD StepInputs inputs(int number) const {
    return {update.lr, update.step_count + tables.table(number).counter, update.seed,
            &transposed.summary->faulty};
  }

  /// Whether `before_begin` reads no device memory, so that the host can call it.
  bool is_known_on_host() const {
    return !tables.is_set() && has_misses == nullptr && tables.lone_table.dynamic == nullptr;
  }

  /// The work for one table, before its sink has read the step's inputs on the device.
  CUEMBED_HD Part<RunSegments, Source, Sink> before_begin(int number) const {
    const TableInfo table = tables.table(number);
    const bool is_cached = table.cache != nullptr;
    const StateLayout layout{update.rule.shape, state_size};
    RowStore store{table.matrix};
    if (is_cached) {
      store = table.cache->cached;
    } else if (table.dynamic != nullptr) {
      store.state = table.dynamic->state_of(update.step_count);
    } else {
      store.state = layout.view(update.state, table.matrix.width, table.state_before);
    }
    return {{transposed, false, {}, transposed.of_table(number, table.first_row)},
            source_of(number).with_width(table.matrix.width),
            {store.rows, store.state, update.rule, number, update.seed != nullptr,
             is_cached && *has_misses != 0, table.cache},
            table.access_width};
  }

  CUEMBED_HD Part<RunSegments, Source, Sink> operator()(int number) const {
    Part<RunSegments, Source, Sink> part = before_begin(number);
    part.sink.begin(inputs(number));
    if (inputs(number).is_faulty()) part.source = source.with_width(0);
    return part;
  }

  /// The step count that this table's update adds to, or null.
  CUEMBED_HD std::int64_t* count_to_raise(int number) const {
    const bool counts = tables.has_own_counters ? !tables.table(number).is_blank() : number == 0;
    return counts && !inputs(number).is_faulty() ? inputs(number).step_count : nullptr;
  }

  CUEMBED_HD void done(int number) const {
    if (std::int64_t* const count = count_to_raise(number)) ++*count;
  }

 private:
  CUEMBED_HD Source source_of([[maybe_unused]] int table) const {
    Source own = source;
    if constexpr (std::is_same_v<Source, GradientRows<G>>) {
      if (stored != nullptr && stored[table].values.rows > 0) {
        own.matrix = stored[table].values.template as<G>();
        // The entries name their rows by position among all the gradients.
        own.matrix.data = own.matrix.row(-stored[table].first_position);
      }
    }
    return own;
  }
};

}  // namespace cuembed::detail

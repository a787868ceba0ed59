#pragma once

#include <utility>
#include <vector>

#include "cuembed/detail/ops/cache.hpp"
#include "cuembed/detail/ops/set_backward.hpp"
#include "cuembed/detail/optim/update_rows.hpp"

namespace cuembed::detail {

/// An update of tables from `first_table` on. A step's last one counts the step.
template <class Rule>
struct TablesUpdate {
  Update<Rule> update;
  SetView set;
  std::int64_t plane_floats;
  /// Not 0 if the input was bad.
  const std::int32_t* veto;
  int first_table = 0;
  bool is_last = true;
  /// With caches: not 0 if a row is in none.
  const std::uint32_t* spills = nullptr;
};

template <class Source, class Rule>
struct UpdateParts : TablesUpdate<Rule> {
  using Sink = UpdateRows<typename Source::Element, Rule>;

  TransposedView transposed;
  Source source;

  bool sums_squares() const { return this->update.rule.is_rowwise(); }

  CUEMBED_HD StepSource steps() const {
    return {this->update.lr, this->update.step_count, this->update.seed, this->veto, this->is_last};
  }

  /// Whether the host can call `unbegun`.
  bool is_lone_table() const {
    return this->set.tables == nullptr && transposed.table_starts == nullptr &&
           this->spills == nullptr;
  }

  /// A part, but for what `steps` has to say.
  CUEMBED_HD Part<RunSegments, Source, Sink> unbegun(int part) const {
    const Update<Rule>& update = this->update;
    const int number = this->first_table + part;
    const TableInfo table = this->set.table(number);
    const std::int64_t state =
        update.rule.is_rowwise() ? table.first_state_row : table.first_element;
    const bool is_cached = table.cache != nullptr;
    const RowStore store =
        is_cached ? table.cache->cached
                  : RowStore{table.matrix, update.state == nullptr ? nullptr : update.state + state,
                             this->plane_floats};
    return {{transposed, false, {}, transposed.of_table(part, table.first_row)},
            source.with_width(table.matrix.width),
            {store.rows, store.state, store.plane_floats, update.rule, number,
             update.seed != nullptr, is_cached && *this->spills != 0, table.cache}};
  }

  CUEMBED_HD Part<RunSegments, Source, Sink> operator()(int part) const {
    Part<RunSegments, Source, Sink> made = unbegun(part);
    made.sink.begin(steps());
    if (steps().is_vetoed()) made.source = source.with_width(0);
    return made;
  }

  CUEMBED_HD void done() const { steps().count_step(); }
};

/// Finds the rows of cached tables, which is all that an update does before it writes.
template <class Ctx, class Rule, class Source>
UpdateParts<Source, Rule> prepare_update(Ctx& context, const SetFacts& set,
                                         TablesUpdate<Rule> tables, const Source& source,
                                         TransposedView transposed) {
  if (!set.caches.empty()) {
    const Places places = place_runs(context, set, tables.first_table, transposed);
    transposed.rows = places.of_entries;
    tables.spills = places.spills;
  }
  return {tables, transposed, source};
}

/// `inputs` are what the update reads while it writes.
template <class Rule>
void check_update(Operation operation, const Update<Rule>& update, const SetFacts& set,
                  DType gradient, const std::vector<Region>& inputs, bool on_gpu) {
  require(gradient == set.dtype() || (gradient == DType::float32 && size_of(set.dtype()) == 2),
          operation, "a gradient has its table's type, or is float32 for a 16-bit table");
  require(update.lr != nullptr && update.step_count != nullptr, operation,
          "the optimizer's lr or step_count is null");
  const std::int64_t floats = state_floats(update.rule, set);
  require(floats == 0 ||
              (update.state != nullptr && reinterpret_cast<std::uintptr_t>(update.state) % 16 == 0),
          operation, "the optimizer's state is null or not aligned to 16 bytes");
  std::vector<Region> outputs;
  outputs.reserve(set.tables.size() + 1);
  outputs.push_back(region("the state", OutFloats(update.state), floats));
  for (const TableInfo& table : set.tables) {
    check_table(operation, "table", table.matrix, on_gpu);
    check_rows_apart(operation, "table", table.matrix.rows, table.matrix.width,
                     table.matrix.stride);
    outputs.push_back(region("a table", table.matrix));
  }
  for (const auto& cache : set.caches) {
    const StateShape shape = state_shape(update.rule, cache->view.window.width);
    require(shape.planes == 0 || shape == cache->view.state, operation,
            "a cached table does not carry this rule's state: call carry_state first");
    outputs.push_back(region("a table's cache", cache->storage));
  }
  for (const Region& output : outputs) {
    for (const Region& input : inputs) check_apart(operation, output, input);
  }
  check_all_apart(operation, std::move(outputs));
}

template <class Device, class G, class Rule>
void run_step(const Device& device, const Update<Rule>& update, const SetLayout& layout,
              Matrix<const G> grad_output, const Transposed& t) {
  using Ctx = Context<Device>;
  constexpr Operation operation = Operation::step;
  const SetFacts& set = SetAccess::on(operation, layout, Ctx::on_gpu);
  const TransposedView& transposed = TransposedAccess::view(operation, t, Ctx::on_gpu);
  check_set_gradient(operation, set, grad_output, t);
  check_update(operation, update, set, dtype_of<G>(),
               {region("grad_output", grad_output), region("t", TransposedAccess::storage(t))},
               Ctx::on_gpu);

  Ctx context(device, operation);
  const TablesUpdate<Rule> tables{update, set.view, set.total_elements,
                                  &transposed.summary->faulty};
  with_gradient_source(grad_output, transposed, feature_map(set, t), [&](const auto& source) {
    gather_reduce_parts(context, prepare_update(context, set, tables, source, transposed),
                        table_parts(set, grad_output, transposed.nnz), Sum<Wide<G>>{});
  });
}

}  // namespace cuembed::detail

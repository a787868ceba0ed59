// An optimizer's two updates. `step` takes the output's gradient and a transpose. `apply` takes
// stored gradients, sorts their rows, and then does the same.
#pragma once

#include <utility>
#include <vector>

#include "cuembed/detail/ops/gradients/backward.hpp"
#include "cuembed/detail/ops/resolve.hpp"
#include "cuembed/detail/optim/update_parts.hpp"

#if !defined(CUEMBED_PRECOMPILED)
#include "cuembed/detail/ops/gradients/stored_grads.hpp"
#endif

namespace cuembed::detail {

/// `inputs` are what the update reads while it writes.
template <class Rule>
void check_update(Operation operation, const Update<Rule>& update, const Tables& tables,
                  DType gradient, const std::vector<Region>& inputs, bool on_gpu) {
  check_trainable(operation, tables);
  check_tables(operation, tables, on_gpu);
  require(gradient == tables.dtype || (gradient == DType::float32 && size_of(tables.dtype) == 2),
          operation,
          tables.formats.size() > 1
              ? "the gradient of a set of several types is float32, or float64 if a table is"
              : "a gradient has its table's type, or is float32 for a 16-bit table");
  require(update.lr != nullptr && update.step_count != nullptr, operation,
          "the optimizer's lr or step_count is null");
  const StateShape shape = update.rule.shape;
  const std::int64_t floats = StateLayout{shape, tables.state_size}.floats();
  check_state(operation, "the optimizer's state", update.state, floats);
  for (const auto& cache : tables.caches) {
    require(shape.arrays() == 0 || shape == cache->view.state, operation,
            "a cached table does not carry this rule's state: call carry_state first");
  }
  for (const auto& [table, number, is_frozen] : tables.dynamic_members()) {
    const GrowingState* const state = table->state_of(update.step_count);
    require(shape.arrays() == 0 || tables.tables[number].is_blank() ||
                (state != nullptr && state->shape == shape),
            operation,
            "a dynamic table does not carry this optimizer's state: call carry_state first");
  }
  if (tables.are_known_apart) return;
  std::vector<Region> outputs;
  outputs.reserve(tables.tables.size() + 1);
  outputs.push_back(region("the state", OutFloats(update.state), floats));
  for (const TableInfo& table : tables.tables) {
    check_rows_apart(operation, "table", table.matrix.rows, table.matrix.width,
                     table.matrix.stride);
    outputs.push_back(region("a table", table.matrix));
  }
  for (const auto& cache : tables.caches) {
    outputs.push_back(region("a table's cache", cache->storage));
  }
  for (const Region& output : outputs) {
    for (const Region& input : inputs) check_apart(operation, output, input);
  }
  check_all_apart(operation, std::move(outputs));
}

template <class Ctx, class Rule, class Source>
void update_tables(Ctx& context, const Update<Rule>& update, const Tables& tables,
                   TransposedView transposed, const Source& source, const PartsShape& shape,
                   const StoredPart* stored = nullptr) {
  const std::uint32_t* const has_misses = resolve_targets(context, tables, transposed);
  const UpdateParts<Source, Rule> parts{
      update, tables.view, tables.state_size, transposed, has_misses, source, stored};
  gather_reduce_parts(context, parts, shape, Sum<Wide<typename Source::Element>>{});
  if (tables.dynamic) advance_clocks(context, tables, &transposed.summary->faulty);
}

template <class Device, class G, class Rule>
void run_step(const Device& device, const Update<Rule>& update, const Tables& tables,
              Matrix<const G> grad_output, const Transposed& t) {
  using Ctx = Context<Device>;
  constexpr Operation operation = Operation::step;
  check_device(operation, tables, Ctx::on_gpu);
  const TransposedView& transposed = TransposedAccess::view(operation, t, Ctx::on_gpu);
  check_output_gradient(operation, tables, grad_output, t);
  require(first_table(TransposedAccess::shape(t).dynamic) == first_table(tables.dynamic), operation,
          "t was made for another table, and a dynamic table takes only its own");
  check_update(operation, update, tables, dtype_of<G>(),
               {region("grad_output", grad_output), region("t", TransposedAccess::storage(t))},
               Ctx::on_gpu);

  Ctx context(device, operation);
  if (tables.dynamic) follow_rows(context, tables, t);
  with_gradient_source<AnyTraits>(
      context, tables, grad_output, transposed, [&](const auto& source, const PartsShape& shape) {
        update_tables(context, update, tables, transposed, source, shape);
      });
}

template <class G, class Device, class Rule>
void run_apply(const Device& device, const Update<Rule>& update, const Tables& tables,
               const SmallVector<StoredGrad>& grads) {
  using Ctx = Context<Device>;
  constexpr Operation operation = Operation::apply;
  check_device(operation, tables, Ctx::on_gpu);
  require(grads.size() == tables.tables.size(), operation, "there are ", grads.size(),
          " gradients for ", tables.table_count(), " tables");
  const StoredBatch batch(grads);
  check_sortable(operation, tables.total_rows);
  PartsShape shape = table_parts(tables, dtype_of<G>(), batch.nnz);
  shape.sizes = tables.is_set() ? batch.sizes.data() : nullptr;
  shape.access_limit = 16;
  std::vector<Region> inputs;
  for (int i = 0; i < tables.table_count(); ++i) {
    const TableInfo& table = tables.tables[i];
    const InMatrix values = grads[i].values;
    require(!table.is_blank() || values.rows == 0, operation, "table ", i, " takes no gradient");
    if (table.is_blank()) continue;
    require(values.dtype == dtype_of<G>(), operation, "gradient ", i,
            " has another type than the call names");
    const bool is_dense = !grads[i].rows && values.rows > 0;
    check_shape(operation, "the gradient", values, is_dense ? table.matrix.rows : values.rows,
                table.matrix.width);
    shape.access_limit = std::min(shape.access_limit, access_limit_of(values, table));
    inputs.push_back(region("the gradient", values));
  }
  check_update(operation, update, tables, dtype_of<G>(), inputs, Ctx::on_gpu);

  Ctx context(device, operation);
  for (int i = 0; i < tables.table_count(); ++i) {
    const Lookups rows =
        lookup_of_rows(nullptr, grads[i].values.rows, tables.tables[i].matrix.rows);
    if (grads[i].rows) check_entries(context, rows.with_indices(grads[i].rows));
  }
  const SortedGrads sorted = sort_stored_grads(context, tables, batch);
  const GradientRows<G> first{{grads[0].values.template as<G>()}, {}};
  update_tables(context, update, tables, sorted.transposed, first, shape, sorted.parts);
}

struct FillFloats {
  float* first;
  float value;

  CUEMBED_HD void operator()(std::int64_t i, ThreadGroup /*group*/, CacheCounts& /*counts*/) const {
    first[i] = value;
  }
};

template <class Device>
void run_reset_state(const Device& device, const std::vector<StateArray>& arrays,
                     const StateLayout& layout, float* state) {
  check_state(Operation::step, "the optimizer's state", state, layout.floats());
  Context<Device> context(device, Operation::step);
  for (int array = 0; array < layout.shape.arrays(); ++array) {
    const std::int64_t floats = arrays[array].is_per_row ? layout.size.rows : layout.size.elements;
    run_list(context, {floats}, Mapping::thread_per_item,
             FillFloats{state + layout.offset(array, {}),
                        static_cast<float>(arrays[array].initial_value)});
  }
}

}  // namespace cuembed::detail

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "cuembed/detail/ops/dynamic/declarations.hpp"
#include "cuembed/detail/tables/scattered_rows.hpp"
#include "cuembed/optimizers.hpp"
#include "dynamic/copies.hpp"
#include "dynamic/growth.hpp"
#include "ops/operations.hpp"
#include "ops/transposed.hpp"
#include "tables/tables.hpp"

namespace cuembed::python {
namespace {

using Rule = detail::BuiltInRule;

/// (name, default, limit) for each hyperparameter of a rule.
nb::list list_hyperparameters(const std::string& name) {
  nb::list all;
  Rule::named(name, {}).chosen.visit([&](auto rule) {
    rule.hyperparameters([&](const char* key, double value, double limit = INFINITY) {
      all.append(nb::make_tuple(key, value, limit));
    });
  });
  return all;
}

nb::list list_state_arrays(const std::string& name, const std::vector<double>& numbers) {
  nb::list all;
  for (const StateArray& array : state_arrays(Rule::named(name, numbers))) {
    all.append(nb::make_tuple(array.name, array.is_per_row, array.initial_value));
  }
  return all;
}

/// The floats of a state buffer and, for each table that keeps its state there, where its arrays
/// start. `given` is a `BoundTables`, or the (rows, width) of a table with a buffer of its own.
nb::tuple describe_layout(const std::string& name, const std::vector<double>& numbers,
                          nb::handle given) {
  const Rule rule = Rule::named(name, numbers);
  const auto extent = [&](int axis) { return nb::cast<std::int64_t>(given[axis]); };
  const detail::Tables tables = nb::isinstance<BoundTables>(given)
                                    ? nb::cast<const BoundTables&>(given).description()
                                    : detail::Tables::of_shape(extent(0), extent(1));
  nb::list offsets;
  for (int table = 0; table < tables.table_count(); ++table) {
    if (tables.tables[table].cache != nullptr || tables.tables[table].dynamic != nullptr) continue;
    nb::list own;
    for (int array = 0; array < rule.shape.arrays(); ++array) {
      own.append(state_offset(rule, tables, array, table));
    }
    offsets.append(own);
  }
  return nb::make_tuple(state_floats(rule, tables), offsets);
}

/// An optimizer as Python holds it.
struct BoundOptimizer {
  /// Runs `operation(device, optimizer, gradient)`, with the gradient in its element type, after
  /// the updates that other threads and streams began.
  template <class Scratch, class Operation>
  void update(Call& call, const BoundTables& updated, const Scratch& scratch_bytes,
              InMatrix gradient, const Operation& operation) const {
    const Optimizer<Rule> own{
        rule, static_cast<float*>(state.data()), static_cast<const double*>(lr.data()),
        static_cast<std::int64_t*>(step_count.data()),
        is_stochastic ? static_cast<const std::int64_t*>(seed.data()) : nullptr};
    const bool is_queued = call.device().on_gpu() && !call.is_capturing();
    call.run(scratch_bytes, [&](const auto& device) {
      const WriteLock lock(tables->addresses());
      if (is_queued && last_update) last_update->order_before(call.stream());
      with_typed(gradient, [&](auto typed) { operation(device, own, typed); });
      if (is_queued) last_update = gpu::Event(call.stream());
    });
    updated.mark_written();
  }

  [[nodiscard]] std::vector<BoundCache::Lease> use_in(Call& call,
                                                      const BoundTables& updated) const {
    updated.use_in(call);
    updated.sync_other_caches(call, Access::write);
    persistent.use_in(call);
    auto leases = updated.lease_rows(call);
    for (const auto& [cache, own] : carried) {
      if (updated.has_cache(cache)) cache->carry(call, own);
    }
    return leases;
  }

  /// `selection` is None for all the tables, or else from `select_tables`.
  const BoundTables& tables_for(nb::handle selection) const {
    return selection.is_none() ? *tables : nb::cast<const BoundTables&>(selection);
  }

  nb::object tables_object;
  const BoundTables* tables = nullptr;
  Rule rule;
  bool is_stochastic = false;
  Array state, lr, step_count, seed;
  PersistentArrays persistent;
  std::vector<std::pair<BoundCache*, std::shared_ptr<CarriedState>>> carried;
  std::vector<std::shared_ptr<StateOwner>> growing;
  mutable std::optional<gpu::Event> last_update;
};

/// `initialize(state, lr, step_count, seed)` writes the new arrays. `host_states` has the initial
/// state of each cached table. With `counts_each`, every table has a step count of its own, and
/// updates must go through `select_tables`.
BoundOptimizer make_optimizer(nb::handle frameworks, nb::handle tables_object,
                              const std::string& name, const std::vector<double>& numbers,
                              bool is_stochastic, bool counts_each, const nb::list& host_states,
                              nb::handle initialize, nb::handle stream) {
  const auto& tables = nb::cast<const BoundTables&>(tables_object);
  Call call(name.c_str(), frameworks, {tables.primary()}, stream);
  PersistentArrays::refuse_under_capture(call);
  tables.use_in(call);
  tables.check_updatable(call);
  BoundOptimizer made;
  made.tables_object = nb::borrow(tables_object);
  made.tables = &tables;
  made.rule = Rule::named(name, numbers);
  made.is_stochastic = is_stochastic;
  made.state = call.allocate({state_floats(made.rule, tables.description())}, "float32");
  made.lr = call.allocate({}, "float64");
  made.step_count =
      call.allocate(counts_each ? Shape{tables.description().table_count()} : Shape{}, "int64");
  made.seed = call.allocate({}, "int64");
  const nb::tuple arrays = nb::make_tuple(made.state.object(), made.lr.object(),
                                          made.step_count.object(), made.seed.object());
  initialize(*arrays);
  made.persistent = PersistentArrays(call, "the optimizer's state", arrays);
  for (const BoundTables::Table& table : tables.all()) {
    if (table.cache == nullptr) continue;
    Array host(host_states[made.carried.size()], nullptr, std::nullopt);
    made.carried.emplace_back(table.cache,
                              table.cache->make_state(call, made.rule, std::move(host)));
  }
  for (const detail::DynamicMember& member : tables.description().dynamic_members()) {
    if (made.rule.shape.arrays() == 0) break;
    const void* const owner = made.step_count.data();
    made.growing.push_back(std::make_shared<StateOwner>(member, owner));
    allocate_for(call, shared(member), "the optimizer's state", [&] {
      call.run(no_scratch, [&](const auto& device) {
        detail::run_carry_state(device, *member.table, owner, made.rule.shape,
                                state_arrays(made.rule));
      });
    });
  }
  const auto leases = made.use_in(call, tables);
  return made;
}

/// Some of an optimizer's tables, for an update by the transposes of `set`, or of a lone table if
/// that is None. See `Tables::for_update` for `members`, and `BoundTables::trust`.
BoundTables select_tables(nb::handle frameworks, const BoundOptimizer& optimizer, nb::handle set,
                          const std::vector<int>& members) {
  const BoundTables& own = *optimizer.tables;
  const detail::Tables& owned = own.description();
  Call call("step", frameworks, {own.primary()}, nb::none());
  own.follow_growth(call);
  if (!set.is_none()) nb::cast<const BoundTables&>(set).follow_growth(call);
  const auto is_known = [&](int member) {
    return member >= (set.is_none() ? 0 : -1) && member < optimizer.step_count.size();
  };
  call.require(!members.empty() && std::all_of(members.begin(), members.end(), is_known),
               "the optimizer has no such table");
  const detail::Tables looked_up =
      set.is_none() ? owned.only(members[0]) : nb::cast<const BoundTables&>(set).description();
  BoundTables selected(call, own, members, looked_up.for_update(owned, members));
  // The optimizer's constructor has checked that its tables lie apart.
  selected.trust();
  return selected;
}

/// Changes the hyperparameters. The caller has checked that they need the same state arrays.
void retune(BoundOptimizer& optimizer, const std::string& name,
            const std::vector<double>& numbers) {
  optimizer.rule = Rule::named(name, numbers);
}

/// Calls `write()`, which changes the state, with its device and the stream made current.
void write_state(nb::handle frameworks, const BoundOptimizer& optimizer,
                 const std::string& operation, nb::handle write, bool must_wait,
                 nb::handle stream) {
  Call call(operation.c_str(), frameworks, {{optimizer.lr.object(), "the optimizer"}}, stream);
  call.refuse_under_capture("the write", "would be repeated by every replay");
  optimizer.persistent.use_in(call);
  write();
  if (call.device().on_gpu()) call.finish();
  if (must_wait) call.wait();
}

/// Array number `array` of the state of dynamic table number `table`. See `copy_numbered_rows`.
nb::object copy_state(nb::handle frameworks, const BoundOptimizer& optimizer, int table, int array,
                      nb::handle numbers, nb::handle values) {
  Call call = optimizer.tables->start_call("the optimizer's state", frameworks,
                                           {numbers, "row_numbers"}, nb::none());
  const detail::DynamicMembers alone = optimizer.tables->description().only(table).dynamic;
  lease_dynamic(call, alone);
  const detail::Dynamic* const dynamic = detail::first_table(alone);
  const auto* const state =
      dynamic != nullptr ? dynamic->state_of(optimizer.step_count.data()) : nullptr;
  if (state == nullptr || array >= state->shape.arrays())
    call.fail(PyExc_ValueError, "there is no such array");
  const std::int64_t width = dynamic->view.rows.width;
  const bool is_plane = array < state->shape.planes;
  const InMatrix rows = is_plane ? Matrix<float>{state->view.plane(array), dynamic->capacity(),
                                                 width, state->view.row_floats}
                                 : Matrix<float>{state->view.rows, dynamic->capacity(), 1};
  return copy_numbered_rows(
      call, {detail::ByteRows::of(rows), "float32", is_plane ? Shape{width} : Shape{}}, numbers,
      values);
}

void call_step(nb::handle frameworks, const BoundOptimizer& optimizer, nb::handle selection,
               nb::handle grad_output, const BoundTransposed& t, nb::handle stream) {
  const BoundTables& tables = optimizer.tables_for(selection);
  const detail::Tables& described = tables.description();
  Call call = tables.start_call("step", frameworks, {grad_output, "grad_output"}, stream);
  const auto leases = optimizer.use_in(call, tables);
  t.check_made_for(call, described);
  t.use_in(call);
  const std::int64_t width = described.output_columns;
  call.require(t.width.value_or(width) == width, "t was made for a width of ", t.width.value_or(0),
               ", but the table has ", width);
  Array gradient = read_gradient(call, grad_output);
  t.check_gradient(call, gradient, width);
  if (gradient.float_type() != described.dtype) {
    gradient = as_type(call, std::move(gradient), "grad_output", wide_type(described.dtype));
  }
  const InMatrix rows = gradient.matrix();
  const auto scratch_bytes = [&] {
    return step_scratch_bytes(described, rows, t.transposed.nnz());
  };
  optimizer.update(call, tables, scratch_bytes, rows,
                   [&](const auto& device, const auto& own, auto typed) {
                     step(device, own, described, typed, t.transposed);
                   });
}

/// A step whose gradient, of mode concat, lies in several arrays. If they cannot be read where they
/// lie, it does nothing and returns false.
bool call_scattered_step(nb::handle frameworks, const BoundOptimizer& optimizer,
                         const BoundTables& tables, const nb::tuple& pieces,
                         const BoundTransposed& t) {
  const detail::Tables& described = tables.description();
  const nb::object first = pieces[0];
  Call call = tables.start_call("step", frameworks, {first, "grad_output"}, nb::none());
  const auto leases = optimizer.use_in(call, tables);
  t.check_made_for(call, described);
  t.use_in(call);
  std::vector<Array> arrays;
  std::vector<InMatrix> matrices;
  for (const nb::handle piece : pieces) {
    arrays.push_back(read_gradient(call, piece));
    matrices.push_back(arrays.back().matrix());
  }
  const auto rows = detail::ScatteredRows::of(matrices);
  if (!rows || rows->spanning.dtype != described.dtype) {
    if (call.device().on_gpu()) call.finish();
    return false;
  }
  const std::int64_t nnz = t.transposed.nnz();
  detail::Arena arena;
  rows->lay_out(arena, nnz);
  const Array storage = call.allocate_bytes(arena.bytes_needed());
  const auto scratch_bytes = [&] { return step_scratch_bytes(described, rows->spanning, nnz); };
  optimizer.update(call, tables, scratch_bytes, rows->spanning,
                   [&](const auto& device, const auto& own, auto typed) {
                     step(device, own, described, typed,
                          detail::run_scatter(device, t.transposed, *rows, storage.bytes()));
                   });
  return true;
}

/// One table's gradient, from (values, rows, mark, row count). A dense one has only the first.
struct Gradient {
  Gradient(Call& call, const BoundTables::Table& table, nb::handle given)
      : name("the gradient of " + table.label),
        values(read_gradient(call, given[0], name.c_str())) {
    const Shape expected{table.matrix.rows, table.matrix.width};
    if (nb::object(given[1]).is_none()) {
      call.require(!table.is_dynamic(), name, " is dense, but that table is dynamic");
      check_shape(call, name.c_str(), values, expected);
      return;
    }
    rows = read_integers(call, {given[1], name.c_str()});
    faulty = read_integers(call, {given[2], name.c_str()});
    call.require(faulty.type_name() == "int32" && faulty.size() == 1, name, " has lost its mark");
    const Shape shape{table.is_dynamic() ? expected[0] : nb::cast<std::int64_t>(given[3]),
                      values.extent(values.ndim() - 1)};
    if (shape != expected) {
      call.fail(PyExc_ValueError, name, " has shape ", to_text(shape), ", expected ",
                to_text(expected));
    }
    check_shape(call, name.c_str(), values, {rows.size(), table.matrix.width});
  }

  StoredGrad stored() const {
    if (!rows) return {values.matrix()};
    return {values.matrix(), rows.input_integers(),
            static_cast<const std::int32_t*>(faulty.data())};
  }

  std::string name;
  Array values, rows, faulty;
};

void call_apply(nb::handle frameworks, const BoundOptimizer& optimizer, nb::handle selection,
                const nb::list& given, nb::handle stream) {
  const BoundTables& tables = optimizer.tables_for(selection);
  const detail::Tables& described = tables.description();
  const nb::object first = given[0][0];
  Call call = tables.start_call("apply", frameworks, {first, "the gradient"}, stream);
  const auto leases = optimizer.use_in(call, tables);
  std::vector<Gradient> gradients;
  DType dtype = described.dtype;
  for (const BoundTables::Table& table : tables.all()) {
    gradients.emplace_back(call, table, given[gradients.size()]);
    if (gradients.back().values.float_type() != described.dtype) dtype = wide_type(dtype);
  }
  // A blank table gets a gradient of no rows.
  std::vector<StoredGrad> grads(described.tables.size(), {{nullptr, dtype, 0, 1, 1}});
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    Gradient& gradient = gradients[i];
    gradient.values = as_type(call, std::move(gradient.values), gradient.name.c_str(), dtype);
    grads[tables.all()[i].number] = gradient.stored();
  }
  const auto scratch_bytes = [&] { return apply_scratch_bytes(grads); };
  optimizer.update(call, tables, scratch_bytes, grads[0].values,
                   [&](const auto& device, const auto& own, auto typed) {
                     apply<std::decay_t<decltype(*typed.data)>>(device, own, described, grads);
                   });
}

}  // namespace

void bind_optimizer(nb::module_& module) {
  const nb::class_<BoundOptimizer> opaque(module, "Optimizer");
  define(module, "hyperparameters", list_hyperparameters);
  define(module, "state_arrays", list_state_arrays);
  define(module, "state_layout", describe_layout);
  define(module, "optimizer", make_optimizer);
  define(module, "select_tables", select_tables);
  define(module, "retune", retune);
  define(module, "write_state", write_state);
  define(module, "copy_state", copy_state);
  define(module, "step", call_step);
  define(module, "scattered_step", call_scattered_step);
  define(module, "apply", call_apply);
}

}  // namespace cuembed::python

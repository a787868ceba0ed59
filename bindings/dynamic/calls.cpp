// The methods of a `DynamicTable`.
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include <optional>
#include <tuple>

#include "cuembed/detail/ops/dynamic/declarations.hpp"
#include "dynamic/copies.hpp"
#include "dynamic/growth.hpp"
#include "ops/operations.hpp"

namespace cuembed::python {
namespace {

/// The fields of `init::Distribution`.
using Described = std::tuple<std::uint8_t, double, double>;
/// Those of `TableHistory`.
using History = std::tuple<std::uint32_t, std::uint32_t, std::uint32_t, std::uint32_t,
                           std::uint64_t, std::uint64_t, std::uint64_t, std::uint64_t>;

/// A call that has one table to itself. Its results follow the framework of `input`.
struct TableCall {
  TableCall(const char* name, nb::handle frameworks, nb::handle bound, Argument input,
            nb::handle stream = nb::none())
      : table(*nb::cast<const BoundDynamic&>(bound).table),
        call(CallTables::start_call(name, frameworks, bound, input, stream)),
        held(call, bound, nb::str("concat")) {}

  template <class Operation>
  void run_and_wait(const Operation& operation) {
    call.refuse_under_capture("the call", "waits for the GPU");
    // A graph may have been replayed on any stream.
    if (table.graph_calls > 0) gpu::wait_for_device();
    call.run(no_scratch, operation);
    call.wait();
  }

  template <class Operation>
  void run_on_ids(const Array& ids, const Operation& operation) {
    const detail::Tables& alone = held.description();
    call.run([&] { return detail::edit_scratch(alone, ids.size()); },
             [&](const auto& device) { operation(device, alone, ids.input_integers()); });
  }

  Shape shape_of_rows(const Array& ids) const {
    Shape shape = ids.shape();
    shape.push_back(table.view.rows.width);
    return shape;
  }

  SharedDynamic& table;
  Call call;
  CallTables held;
};

/// A context manager for work that takes several calls, which no other thread may come between.
struct HeldTables {
  explicit HeldTables(const nb::args& tables) {
    std::vector<detail::DynamicMember> all;
    for (const nb::handle bound : tables) {
      all.push_back({nb::cast<const BoundDynamic&>(bound).table, 0, false});
    }
    members = std::make_shared<const std::vector<detail::DynamicMember>>(std::move(all));
  }

  detail::DynamicMembers members;
  std::optional<Turn> turn;
};

Argument no_input() { return {nb::none(), "the table"}; }

BoundDynamic make_dynamic(nb::handle frameworks, nb::handle example, std::int64_t width,
                          nb::handle dtype, const Described& described, std::int64_t admit_after,
                          nb::handle counters, nb::handle max_rows, bool is_lfu) {
  Call call("DynamicTable", frameworks, {{example, "the table"}}, nb::none());
  PersistentArrays::refuse_under_capture(call);
  const auto [kind, shift, scale] = described;
  const DynamicOptions options{{static_cast<init::Distribution::Kind>(kind), shift, scale},
                               0,
                               {},
                               admit_after,
                               read_integer(call, {counters, "admission_counters"}),
                               read_integer(call, {max_rows, "max_rows"}),
                               is_lfu ? Evict::lfu : Evict::lru};
  const DType type = read_dtype(call, {dtype, "dtype"}).value_or(DType::float32);
  const std::shared_ptr<SharedDynamic> table = SharedDynamic::make(call.device(), example);
  allocate_for(call, *table, "the table", [&] {
    call.run(no_scratch, [&](const auto& device) {
      detail::run_make_dynamic(device, *table, width, type, options);
    });
  });
  return {table};
}

std::uint64_t initial_key(std::uint64_t seed, const nb::bytes& name) {
  return detail::InitialRows({}, seed, {name.c_str(), name.size()}).key();
}

void set_initial_key(nb::handle frameworks, nb::handle bound, std::uint64_t key) {
  TableCall own("DynamicTable", frameworks, bound, no_input());
  own.run_and_wait(
      [&](const auto& device) { detail::run_set_initial_key(device, own.table, key); });
}

void call_reserve(nb::handle frameworks, nb::handle bound, std::int64_t rows, nb::handle stream) {
  TableCall own("reserve", frameworks, bound, no_input(), stream);
  reserve_rows(own.call, own.table, rows);
}

nb::object call_rows(nb::handle frameworks, nb::handle bound, nb::handle given, nb::handle stream) {
  TableCall own("rows", frameworks, bound, {given, "ids"}, stream);
  const Array ids = read_ids(own.call, {given, "ids"});
  const Array out = own.call.allocate(own.shape_of_rows(ids), name_of(own.table.view.rows.dtype));
  own.run_on_ids(ids, [&](const auto& device, const auto& table, InIntegers list) {
    detail::run_read_rows(device, table, list, out.matrix());
  });
  return out.object();
}

void call_assign(nb::handle frameworks, nb::handle bound, nb::handle given, nb::handle rows_object,
                 nb::handle stream) {
  TableCall own("assign", frameworks, bound, {given, "ids"}, stream);
  const Array ids = read_ids(own.call, {given, "ids"});
  Array rows = read_gradient(own.call, rows_object, "rows");
  if (ids.size() == 0 && rows.size() == 0) return;
  check_shape(own.call, "rows", rows, own.shape_of_rows(ids));
  rows = as_type(own.call, std::move(rows), "rows", own.table.view.rows.dtype);
  ++own.table.version;
  admit_with_room(own.call, own.held, {ids.size()}, [&] {
    own.run_on_ids(ids, [&](const auto& device, const auto& table, InIntegers list) {
      detail::run_assign(device, table, list, rows.matrix());
    });
  });
}

void call_remove(nb::handle frameworks, nb::handle bound, nb::handle given, nb::handle stream) {
  TableCall own("remove", frameworks, bound, {given, "ids"}, stream);
  const Array ids = read_ids(own.call, {given, "ids"});
  ++own.table.version;
  ++own.table.turnover;
  own.table.forget_listing();
  own.run_on_ids(ids, [&](const auto& device, const auto& table, InIntegers list) {
    detail::run_remove(device, table, list, ids.size());
  });
}

/// `tables` is a dynamic table or a `BoundTables`.
void call_unpin(nb::handle frameworks, nb::handle tables, nb::handle stream) {
  Call call = CallTables::start_call("unpin", frameworks, tables, no_input(), stream);
  const CallTables held(call, tables, nb::str("concat"));
  call.run(no_scratch, [&](const auto& device) { detail::run_unpin(device, held.description()); });
}

/// The fields of `DynamicStats`, and the history.
nb::tuple call_stats(nb::handle frameworks, nb::handle bound, nb::handle stream) {
  TableCall own("stats", frameworks, bound, no_input(), stream);
  detail::DynamicCounters counters;
  own.run_and_wait(
      [&](const auto& device) { counters = detail::run_read_counters(device, own.table); });
  const DynamicStats all = detail::stats_of(own.table, counters);
  const auto [clock, hand, admitted, evicted, removed, rejected] = counters.history;
  return nb::make_tuple(
      nb::make_tuple(all.rows, all.capacity, all.admitted, all.evicted, all.removed, all.rejected,
                     all.row_bytes, all.state_bytes, all.map_bytes, all.admission_bytes),
      History{clock.period, clock.step_start, clock.steps, hand, admitted, evicted, removed,
              rejected});
}

/// The fields of `ListedIds`, as bytes.
nb::tuple call_list_ids(nb::handle frameworks, nb::handle bound, nb::handle stream) {
  TableCall own("ids", frameworks, bound, no_input(), stream);
  detail::ListedIds listed;
  own.run_and_wait([&](const auto& device) { listed = detail::run_list_ids(device, own.table); });
  const auto bytes = [](std::vector<std::int64_t> numbers) {
    return nb::bytearray(numbers.data(), numbers.size() * sizeof(std::int64_t));
  };
  return nb::make_tuple(bytes(std::move(listed.ids)), bytes(std::move(listed.rows)),
                        bytes(std::move(listed.free_rows)));
}

/// The caller has checked the arrays, as `StoredIds` describes them.
void call_restore(nb::handle frameworks, nb::handle bound, nb::handle ids_object,
                  nb::handle rows_object, nb::handle free_object, const History& history) {
  TableCall own("load", frameworks, bound, no_input());
  const Array ids = read_integers(own.call, {ids_object, "ids"});
  const Array rows = read_integers(own.call, {rows_object, "row_numbers"});
  const Array free_rows = read_integers(own.call, {free_object, "free_rows"});
  check_shape(own.call, "row_numbers", rows, ids.shape());
  const auto [period, step_start, steps, hand, admitted, evicted, removed, rejected] = history;
  const detail::StoredIds stored{
      ids.input_integers(),
      rows.input_integers(),
      ids.size(),
      free_rows.input_integers(),
      free_rows.size(),
      {{period, step_start, steps}, hand, admitted, evicted, removed, rejected}};
  ++own.table.version;
  ++own.table.turnover;
  own.table.forget_listing();
  own.run_and_wait([&](const auto& device) { detail::run_restore(device, own.table, stored); });
}

/// `name` is "rows", "usage" or "admission". See `copy_numbered_rows`.
nb::object call_copy(nb::handle frameworks, nb::handle bound, const std::string& name,
                     nb::handle numbers, nb::handle values) {
  TableCall own("DynamicTable", frameworks, bound, {numbers, "row_numbers"});
  const detail::DynamicView& view = own.table.view;
  OwnArray array{detail::ByteRows::of(view.rows), name_of(view.rows.dtype), {view.rows.width}};
  if (name == "usage") {
    array = {{reinterpret_cast<char*>(view.usage), view.evicts() ? view.rows.rows : 0, 8, 8},
             "int64",
             {}};
  } else if (name == "admission") {
    array = {{reinterpret_cast<char*>(view.admission.cells), view.admission.cell_count, 4, 4},
             "int32",
             {}};
  }
  if (!values.is_none()) ++own.table.version;
  return copy_numbered_rows(own.call, array, numbers, values);
}

}  // namespace

nb::object copy_numbered_rows(Call& call, const OwnArray& own, nb::handle numbers_object,
                              nb::handle values) {
  const Array numbers =
      numbers_object.is_none() ? Array() : read_integers(call, {numbers_object, "row_numbers"});
  const std::int64_t count = numbers ? numbers.size() : own.rows.rows;
  Shape shape = own.row_shape;
  shape.insert(shape.begin(), count);
  const bool writes = !values.is_none();
  const bool has_integers = own.element[0] == 'i';
  const Array dense = !writes        ? call.allocate(shape, own.element)
                      : has_integers ? read_integers(call, {values, "the values"})
                                     : read_weights(call, values);
  check_shape(call, "the values", dense, shape);
  call.require(dense.type_name() == own.element, "the values have type ", dense.type_name(),
               ", expected ", own.element);
  const detail::CopyNumberedRows copy{
      own.rows,
      numbers ? numbers.input_integers() : nullptr,
      {static_cast<char*>(dense.data()), count, own.rows.bytes, own.rows.bytes},
      writes};
  call.run(no_scratch, [&](const auto& device) { detail::run_copy_rows(device, copy); });
  return writes ? nb::none() : dense.object();
}

void bind_dynamic(nb::module_& module) {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const UnknownId& error) {
      PyErr_SetString(PyExc_KeyError, error.what());
    }
  });
  // Python must tell it from the RuntimeError of a failed CUDA context.
  const nb::exception<TableFull> table_full(module, "TableFull", PyExc_RuntimeError);
  const auto field = [](auto member) {
    return [member](const BoundDynamic& bound) { return (*bound.table).*member; };
  };
  nb::class_<BoundDynamic>(module, "Dynamic")
      .def("frozen", [](const BoundDynamic& bound) { return BoundDynamic{bound.table, true}; })
      .def("abandon", [](const BoundDynamic& bound) { bound.table->is_abandoned = true; })
      .def("is_held_by_graph",
           [](const BoundDynamic& bound) { return is_held_by_graph(*bound.table); })
      .def_prop_ro("version", field(&SharedDynamic::version))
      .def_prop_ro("turnover", field(&SharedDynamic::turnover))
      .def_prop_ro("example", field(&SharedDynamic::example))
      .def_prop_ro("capacity", [](const BoundDynamic& bound) { return bound.table->capacity(); })
      .def_prop_ro("width", [](const BoundDynamic& bound) { return bound.table->view.rows.width; })
      .def_prop_ro("dtype",
                   [](const BoundDynamic& bound) { return name_of(bound.table->view.rows.dtype); })
      .def_prop_ro("admission_counters",
                   [](const BoundDynamic& bound) { return bound.table->view.admission.cell_count; })
      .def_prop_ro("initial_key",
                   [](const BoundDynamic& bound) { return bound.table->view.initial.key(); })
      .def_prop_rw(
          "listing",
          [](const BoundDynamic& bound) {
            return bound.table->listing.is_valid() ? bound.table->listing : nb::none();
          },
          [](const BoundDynamic& bound, const nb::object& listing) {
            if (bound.table->graph_calls == 0) bound.table->listing = listing;
          });
  nb::class_<HeldTables>(module, "HeldTables")
      .def(nb::init<const nb::args&>())
      .def("__enter__", [](HeldTables& held) { held.turn.emplace(held.members); })
      .def("__exit__", [](HeldTables& held, const nb::args& /*error*/) { held.turn.reset(); });
  define(module, "dynamic_table", make_dynamic);
  define(module, "initial_key", initial_key);
  define(module, "set_initial_key", set_initial_key);
  define(module, "reserve", call_reserve);
  define(module, "rows_of_ids", call_rows);
  define(module, "assign", call_assign);
  define(module, "remove", call_remove);
  module.def("unpin", call_unpin, nb::arg(), nb::arg(), nb::arg("stream").none() = nb::none());
  define(module, "dynamic_stats", call_stats);
  define(module, "list_ids", call_list_ids);
  define(module, "restore", call_restore);
  define(module, "copy_dynamic", call_copy);
}

}  // namespace cuembed::python

#include "cuembed/table_set.hpp"
#include "ops/operations.hpp"
#include "ops/transposed.hpp"
#include "tables/call_tables.hpp"

namespace cuembed::python {
namespace {

/// A lone table is not passed, since its transpose depends only on its number of rows.
detail::Tables describe_lone_table(const Call& call, nb::handle num_rows, nb::handle mode) {
  const std::optional<std::int64_t> rows = read_integer(call, {num_rows, "num_rows"});
  if (!rows) call.fail(PyExc_TypeError, "num_rows is None, expected an integer");
  call.require(*rows >= 0 && *rows < UINT32_MAX, "num_rows is ", *rows,
               ", expected 0 or more and fewer than 2^32 - 1");
  return detail::Tables::of_shape(*rows, 1, read_mode(call, mode));
}

BoundTransposed call_transpose(nb::handle frameworks, nb::handle set_or_num_rows,
                               const nb::tuple& bags_tuple, nb::handle stream) {
  const BatchArguments given(bags_tuple);
  const auto* set = bound_as<BoundTables>(set_or_num_rows);
  const auto* dynamic = bound_as<BoundDynamic>(set_or_num_rows);
  Call call =
      set != nullptr || dynamic != nullptr
          ? CallTables::start_call("transpose", frameworks, set_or_num_rows, given.indices, stream)
          : Call("transpose", frameworks,
                 {given.indices, given.offsets, given.bag_ids, given.weights}, stream);
  std::optional<detail::Tables> lone;
  if (set != nullptr) {
    set->use_in(call);
  } else if (dynamic != nullptr) {
    lone.emplace(import_table(call, {set_or_num_rows, "table"}).description,
                 read_mode(call, given.mode.object));
  } else {
    lone = describe_lone_table(call, set_or_num_rows, given.mode.object);
  }
  const detail::Tables& tables = lone ? *lone : set->description();
  check_transposable(call, tables);
  const Batch batch(call, given, tables);
  call.require(batch.mode() != Mode::max,
               "the transpose of mode max holds the winners, so only forward can make it: use "
               "forward(..., return_transpose=True)");
  BoundTransposed t(call, batch, tables);
  call.run([&] { return transpose_scratch_bytes(tables, batch.bags()); },
           [&](const auto& device) {
             t.transposed = transpose(device, tables, batch.bags(), t.storage.bytes());
           });
  t.mark_made(call);
  return t;
}

nb::tuple call_to_coo(nb::handle frameworks, const BoundTransposed& t, nb::handle stream) {
  Call call("to_coo", frameworks, {{t.storage.object(), "t"}}, stream);
  t.check_made_for_lone_table(call);
  call.require(!detail::TransposedAccess::shape(t.transposed).dynamic,
               "t is of a dynamic table, whose rows have no fixed numbers to list");
  call.refuse_under_capture("the size of the result", "needs a wait for the GPU");
  t.use_in(call);
  const Shape shape{t.summary(call).entries};
  const Array rows = call.allocate(shape, "index");
  const Array bag_ids = call.allocate(shape, "index");
  const char* weight_type = t.weight_type == DType::float64 ? "widest" : "float32";
  const Array weights = t.weight_type ? call.allocate(shape, weight_type) : Array();
  if (shape[0] > 0) {
    call.run(no_scratch, [&](const auto& device) {
      to_coo(device, t.transposed, rows.integers(), bag_ids.integers(), weights.floats());
    });
  }
  return nb::make_tuple(rows.object(), bag_ids.object(),
                        weights ? weights.object() : nb::object(nb::none()));
}

}  // namespace

void bind_transpose(nb::module_& module) {
  nb::class_<BoundTransposed>(module, "Transposed")
      .def_prop_ro("num_rows", [](const BoundTransposed& t) { return t.transposed.num_rows(); })
      .def_prop_ro("is_dynamic", [](const BoundTransposed& t) {
        return detail::TransposedAccess::shape(t.transposed).dynamic != nullptr;
      });
  define(module, "transpose", call_transpose);
  define(module, "to_coo", call_to_coo);
}

}  // namespace cuembed::python

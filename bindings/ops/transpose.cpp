#include "cuembed/transpose.hpp"

#include "ops/operations.hpp"
#include "ops/snapshot.hpp"

namespace cuembed::python {
namespace {

Snapshot call_transpose(nb::handle frameworks, const nb::tuple& bags_tuple, nb::handle num_rows,
                        nb::handle stream) {
  const BatchArguments given(bags_tuple);
  Call call("transpose", frameworks, {given.indices, given.offsets, given.bag_ids, given.weights},
            stream);
  const std::optional<std::int64_t> rows = read_integer(call, {num_rows, "num_rows"});
  if (!rows) call.fail(PyExc_TypeError, "num_rows is None, expected an integer");
  call.require(*rows >= 0 && *rows < UINT32_MAX, "num_rows is ", *rows,
               ", expected 0 or more and fewer than 2^32 - 1");
  const Batch batch(call, given);
  batch.check_needs_no_winners(call);
  Snapshot t(call, batch, Array());
  call.run([&] { return transpose_scratch_bytes(batch.bags(), batch.mode()); },
           [&](const auto& device) {
             t.transposed = transpose(device, batch.bags(), *rows, batch.mode(), t.storage.bytes());
           });
  t.mark_made(call);
  return t;
}

nb::tuple call_to_coo(nb::handle frameworks, const Snapshot& t, nb::handle stream) {
  Call call("to_coo", frameworks, {{t.storage.object(), "t"}}, stream);
  t.check_made_for(call);
  call.refuse_under_capture("the size of the result", "needs a wait for the GPU");
  t.lend_to(call);
  const Shape shape{t.summary(call).entries};
  const Array rows = call.allocate(shape, "index");
  const Array bag_ids = call.allocate(shape, "index");
  const char* weight_type = t.weight_type == DType::float64 ? "widest" : "float32";
  const Array weights = t.weight_type ? call.allocate(shape, weight_type) : Array();
  if (shape[0] > 0) {
    call.run([] { return std::size_t{0}; },
             [&](const auto& device) {
               to_coo(device, t.transposed, rows.integers(), bag_ids.integers(), weights.floats());
             });
  }
  return nb::make_tuple(rows.object(), bag_ids.object(),
                        weights ? weights.object() : nb::object(nb::none()));
}

}  // namespace

void bind_transpose(nb::module_& module) {
  nb::class_<Snapshot>(module, "Snapshot").def_prop_ro("num_rows", [](const Snapshot& t) {
    return t.transposed.num_rows();
  });
  define(module, "transpose", call_transpose);
  define(module, "to_coo", call_to_coo);
}

}  // namespace cuembed::python

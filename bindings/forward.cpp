#include "cuembed/forward.hpp"

#include "operations.hpp"
#include "snapshot.hpp"

namespace cuembed::python {
namespace {

nb::object call_forward(nb::handle frameworks, nb::handle table_object, const nb::tuple& bags_tuple,
                        nb::handle out_object, nb::handle out_dtype, nb::handle sum_dtype,
                        bool return_transpose, nb::handle stream) {
  Call call("forward", frameworks, {{table_object, "table"}}, stream);
  const Array table = read_table(call, table_object);
  const Batch batch(call, BatchArguments(bags_tuple));
  const InMatrix rows = table.matrix();
  const Sums sums = read_sums(call, sum_dtype, rows.dtype);
  const DType result_type = read_dtype(call, {out_dtype, "out_dtype"}).value_or(rows.dtype);
  const Output out(call, out_object, batch.output_shape(rows.width), result_type);
  const Bags& bags = batch.bags();
  const Mode mode = batch.mode();

  if (!return_transpose) {
    call.run([&] { return forward_scratch_bytes(rows, bags, mode); },
             with_typed(rows, [&](const auto& device, auto typed) {
               forward(device, typed, bags, mode, out.matrix(), sums);
             }));
    return out.written();
  }
  Snapshot t(call, batch, table);
  call.run([&] { return forward_and_transpose_scratch_bytes(rows, bags, mode); },
           with_typed(rows, [&](const auto& device, auto typed) {
             t.transposed = forward_and_transpose(device, typed, bags, mode, out.matrix(),
                                                  t.storage.bytes(), sums);
           }));
  t.mark_made(call);
  return nb::make_tuple(out.written(), nb::cast(std::move(t)));
}

}  // namespace

void bind_forward(nb::module_& module) { define(module, "forward", call_forward); }

}  // namespace cuembed::python

#include "cuembed/weights_grad.hpp"

#include "batch.hpp"
#include "operations.hpp"

namespace cuembed::python {
namespace {

nb::object call_weights_grad(nb::handle frameworks, nb::handle grad_output, nb::handle table_object,
                             const nb::tuple& bags_tuple, nb::handle stream) {
  Call call("weights_grad", frameworks, {{table_object, "table"}}, stream);
  const Array table = read_table(call, table_object);
  const BatchArguments given(bags_tuple);
  const Batch batch(call, given);
  call.require(batch.mode() != Mode::max, "mode max takes no weights, so they have no gradient");
  const InMatrix rows = table.matrix();
  const Array gradient = read_gradient(call, grad_output);
  check_shape(call, "grad_output", gradient, batch.output_shape(rows.width));

  // A list has no type of its own.
  const DType result_type =
      call.framework_of(given.weights) ? batch.bags().weights.dtype : rows.dtype;
  const Array out = call.allocate(batch.indices().shape(), name_of(result_type));
  call.run([&] { return weights_grad_scratch_bytes(batch.bags(), batch.mode()); },
           with_typed(rows, [&](const auto& device, auto typed) {
             weights_grad(device, gradient.matrix(), typed, batch.bags(), batch.mode(),
                          out.floats());
           }));
  return out.object();
}

}  // namespace

void bind_weights_grad(nb::module_& module) { define(module, "weights_grad", call_weights_grad); }

}  // namespace cuembed::python

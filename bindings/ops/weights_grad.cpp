#include "cuembed/weights_grad.hpp"

#include "ops/batch.hpp"
#include "ops/operations.hpp"
#include "tables/call_tables.hpp"

namespace cuembed::python {
namespace {

nb::object call_weights_grad(nb::handle frameworks, nb::handle grad_output, nb::handle table_object,
                             const nb::tuple& bags_tuple, nb::handle stream) {
  const BatchArguments given(bags_tuple);
  Call call =
      CallTables::start_call("weights_grad", frameworks, table_object, given.indices, stream);
  const CallTables held(call, table_object, given.mode.object);
  const detail::Tables& table = held.description();
  check_trainable(call, table);
  const Batch batch(call, given, table);
  call.require(batch.mode() != Mode::max, "mode max takes no weights, so they have no gradient");
  const Array gradient = read_gradient(call, grad_output);
  check_shape(call, "grad_output", gradient, batch.output_shape(table.output_columns));

  // A list has no type of its own.
  const DType result_type =
      call.framework_of(given.weights) ? batch.bags().weights.dtype : table.dtype;
  const Array out = call.allocate(batch.indices().shape(), name_of(result_type));
  call.run([&] { return detail::cuda::weights_grad_scratch(table, batch.bags()); },
           [&](const auto& device) {
             detail::run_weights_grad<detail::AnyTraits>(device, gradient.matrix(), table,
                                                         batch.bags(), out.floats());
           });
  return out.object();
}

}  // namespace

void bind_weights_grad(nb::module_& module) { define(module, "weights_grad", call_weights_grad); }

}  // namespace cuembed::python

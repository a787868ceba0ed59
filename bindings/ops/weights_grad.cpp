#include "cuembed/weights_grad.hpp"

#include "ops/batch.hpp"
#include "ops/operations.hpp"
#include "tables/cache.hpp"

namespace cuembed::python {
namespace {

std::size_t scratch_bytes(InMatrix /*table*/, const Bags& bags, Mode mode) {
  return weights_grad_scratch_bytes(bags, mode);
}

template <class T>
std::size_t scratch_bytes(const CachedTable<T>& cached, const Bags& bags, Mode mode) {
  return weights_grad_scratch_bytes(cached, bags, mode);
}

/// `source` is `table`, or its cache.
template <class Source>
nb::object differentiate(Call& call, nb::handle grad_output, const Array& table,
                         const Source& source, const BatchArguments& given) {
  const Batch batch(call, given);
  call.require(batch.mode() != Mode::max, "mode max takes no weights, so they have no gradient");
  const InMatrix rows = table.matrix();
  const Array gradient = read_gradient(call, grad_output);
  check_shape(call, "grad_output", gradient, batch.output_shape(rows.width));

  // A list has no type of its own.
  const DType result_type =
      call.framework_of(given.weights) ? batch.bags().weights.dtype : rows.dtype;
  const Array out = call.allocate(batch.indices().shape(), name_of(result_type));
  run_on_table(
      call, source,
      [&](const auto& typed) { return scratch_bytes(typed, batch.bags(), batch.mode()); },
      [&](const auto& device, const auto& typed) {
        weights_grad(device, gradient.matrix(), typed, batch.bags(), batch.mode(), out.floats());
      });
  return out.object();
}

nb::object call_weights_grad(nb::handle frameworks, nb::handle grad_output, nb::handle table_object,
                             const nb::tuple& bags_tuple, nb::handle stream) {
  Call call("weights_grad", frameworks, {{table_object, "table"}}, stream);
  const Array table = read_table(call, table_object);
  return differentiate(call, grad_output, table, PlainTable{table.matrix()},
                       BatchArguments(bags_tuple));
}

nb::object call_cached_weights_grad(nb::handle frameworks, nb::handle grad_output,
                                    BoundCache& cache, const nb::tuple& bags_tuple,
                                    nb::handle stream) {
  const BatchArguments given(bags_tuple);
  Call call("weights_grad", frameworks, {given.indices, cache.leader()}, stream);
  const BoundCache::Lease lease(cache, call);
  return differentiate(call, grad_output, cache.table(), cache, given);
}

}  // namespace

void bind_weights_grad(nb::module_& module) {
  define(module, "weights_grad", call_weights_grad);
  define(module, "cached_weights_grad", call_cached_weights_grad);
}

}  // namespace cuembed::python

// A set's calls that take a batch.
#include "ops/operations.hpp"
#include "ops/snapshot.hpp"
#include "tables/tables.hpp"

namespace cuembed::python {
namespace {

/// Turns `operation(device, TableSet<T>)` into the function of a device that `Call::run` takes.
template <class Operation>
auto with_set(const Tables& tables, const Operation& operation) {
  return [&tables, operation](const auto& device) { operation(device, tables.description()); };
}

void check_transposable(const Call& call, const Tables& tables) {
  tables.check_trainable(call);
  check_sortable(call, (*tables.layout()).total_rows);
}

nb::object call_forward(nb::handle frameworks, const Tables& tables, const nb::tuple& bags_tuple,
                        nb::handle out_object, nb::handle out_dtype, nb::handle sum_dtype,
                        bool return_transpose, nb::handle stream) {
  Call call("forward", frameworks, {tables.guide({bags_tuple[0], "indices"}), tables.leader()},
            stream);
  tables.lend_to(call);
  const auto leases = tables.lease_caches(call);
  if (return_transpose) check_transposable(call, tables);
  const Batch batch = tables.read_batch(call, bags_tuple);
  if (tables.quantized()) check_quantized_sums(call, sum_dtype);
  const Sums sums = read_sums(call, sum_dtype, tables.dtype());
  const Output out(call, out_object, batch.output_shape(tables.output_width()),
                   read_dtype(call, {out_dtype, "out_dtype"}).value_or(tables.dtype()));
  const detail::Tables& layout = *tables.layout();

  const auto scratch_bytes = [&] { return forward_scratch_bytes(layout, batch.bags()); };
  if (!return_transpose) {
    call.run(scratch_bytes, with_set(tables, [&](const auto& device, const auto& set) {
               forward(device, set, batch.bags(), out.matrix(), sums);
             }));
    return out.written();
  }
  Snapshot t(call, batch, layout);
  call.run([&] { return forward_and_transpose_scratch_bytes(layout, batch.bags()); },
           with_set(tables, [&](const auto& device, const auto& set) {
             t.transposed = forward_and_transpose(device, set, batch.bags(), out.matrix(),
                                                  t.storage.bytes(), sums);
           }));
  t.mark_made(call);
  return nb::make_tuple(out.written(), nb::cast(std::move(t)));
}

Snapshot call_transpose(nb::handle frameworks, const Tables& tables, const nb::tuple& bags_tuple,
                        nb::handle stream) {
  Call call("transpose", frameworks, {tables.guide({bags_tuple[0], "indices"}), tables.leader()},
            stream);
  check_transposable(call, tables);
  tables.lend_to(call);
  const Batch batch = tables.read_batch(call, bags_tuple);
  batch.check_needs_no_winners(call);
  Snapshot t(call, batch, *tables.layout());
  call.run([&] { return transpose_scratch_bytes(*tables.layout(), batch.bags()); },
           with_set(tables, [&](const auto& device, const auto& set) {
             t.transposed = transpose(device, set, batch.bags(), t.storage.bytes());
           }));
  t.mark_made(call);
  return t;
}

}  // namespace

void bind_set_forward(nb::module_& module) {
  define(module, "set_forward", call_forward);
  define(module, "set_transpose", call_transpose);
}

}  // namespace cuembed::python

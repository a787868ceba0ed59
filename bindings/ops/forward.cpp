#include "cuembed/forward.hpp"

#include "ops/operations.hpp"
#include "ops/snapshot.hpp"
#include "tables/cache.hpp"

namespace cuembed::python {
namespace {

struct Options {
  nb::handle out, out_dtype, sum_dtype;
  bool return_transpose;
};

/// `source` is `table`, or its cache.
template <class Source>
nb::object look_up(Call& call, const Array& table, const Source& source,
                   const BatchArguments& given, const Options& options) {
  const InMatrix rows = table.matrix();
  if (options.return_transpose) check_sortable(call, rows.rows);
  const Batch batch(call, given);
  const Sums sums = read_sums(call, options.sum_dtype, rows.dtype);
  const DType result_type = read_dtype(call, {options.out_dtype, "out_dtype"}).value_or(rows.dtype);
  const Output out(call, options.out, batch.output_shape(rows.width), result_type);
  const Bags& bags = batch.bags();
  const Mode mode = batch.mode();

  if (!options.return_transpose) {
    run_on_table(
        call, source, [&](const auto& typed) { return forward_scratch_bytes(typed, bags, mode); },
        [&](const auto& device, const auto& typed) {
          forward(device, typed, bags, mode, out.matrix(), sums);
        });
    return out.written();
  }
  Snapshot t(call, batch, table);
  run_on_table(
      call, source,
      [&](const auto& typed) { return forward_and_transpose_scratch_bytes(typed, bags, mode); },
      [&](const auto& device, const auto& typed) {
        t.transposed =
            forward_and_transpose(device, typed, bags, mode, out.matrix(), t.storage.bytes(), sums);
      });
  t.mark_made(call);
  return nb::make_tuple(out.written(), nb::cast(std::move(t)));
}

nb::object call_forward(nb::handle frameworks, nb::handle table_object, const nb::tuple& bags_tuple,
                        nb::handle out, nb::handle out_dtype, nb::handle sum_dtype,
                        bool return_transpose, nb::handle stream) {
  Call call("forward", frameworks, {{table_object, "table"}}, stream);
  const Array table = read_table(call, table_object);
  return look_up(call, table, PlainTable{table.matrix()}, BatchArguments(bags_tuple),
                 {out, out_dtype, sum_dtype, return_transpose});
}

nb::object call_cached_forward(nb::handle frameworks, BoundCache& cache,
                               const nb::tuple& bags_tuple, nb::handle out, nb::handle out_dtype,
                               nb::handle sum_dtype, bool return_transpose, nb::handle stream) {
  const BatchArguments given(bags_tuple);
  Call call("forward", frameworks, {given.indices, cache.leader()}, stream);
  const BoundCache::Lease lease(cache, call);
  return look_up(call, cache.table(), cache, given, {out, out_dtype, sum_dtype, return_transpose});
}

}  // namespace

void bind_forward(nb::module_& module) {
  define(module, "forward", call_forward);
  define(module, "cached_forward", call_cached_forward);
}

}  // namespace cuembed::python

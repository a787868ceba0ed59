#include <nanobind/stl/vector.h>

#include <numeric>

#include "cuembed/table_set.hpp"
#include "dynamic/growth.hpp"
#include "ops/operations.hpp"
#include "ops/transposed.hpp"
#include "tables/call_tables.hpp"

namespace cuembed::python {
namespace {

/// A type that was asked for must suit every table.
Sums read_sums(const Call& call, nb::handle sum_dtype, const detail::Tables& tables) {
  const std::optional<DType> asked = read_dtype(call, {sum_dtype, "sum_dtype"});
  if (!asked) return Sums::wide;
  for (const detail::FormatGroup& group : tables.formats) {
    const DType own = group.format.dtype;
    const DType wide = wide_type(own);
    call.require(asked == wide || asked == own, "sum_dtype is ", name_of(*asked), ", but a ",
                 group.format.is_quantized ? "quantized" : name_of(own), " table sums in ",
                 name_of(wide), own == wide ? "" : " or in its own type");
  }
  return asked == wide_type(*asked) ? Sums::wide : Sums::table_type;
}

EntryCounts count_entries(const Bags& bags, int features, nb::handle lengths) {
  std::vector<std::int64_t> each;
  if (bags.layout() == Bags::Layout::fixed) {
    each.assign(features, bags.nnz() / features);
  } else if (!lengths.is_none()) {
    each = nb::cast<std::vector<std::int64_t>>(lengths);
  }
  const bool add_up = each.size() == static_cast<std::size_t>(features) &&
                      std::accumulate(each.begin(), each.end(), std::int64_t{0}) == bags.nnz();
  return {bags.nnz(), add_up ? std::move(each) : std::vector<std::int64_t>(), true};
}

nb::object call_forward(nb::handle frameworks, nb::handle tables_object,
                        const nb::tuple& bags_tuple, nb::handle out_object, nb::handle out_dtype,
                        nb::handle sum_dtype, bool return_transpose, nb::handle stream) {
  const BatchArguments given(bags_tuple);
  Call call = CallTables::start_call("forward", frameworks, tables_object, given.indices, stream);
  if (!call.is_capturing()) call.keep_no_arrays();
  CallTables held(call, tables_object, given.mode.object);
  const detail::Tables& tables = held.description();
  if (return_transpose) check_transposable(call, tables);
  const Batch batch(call, given, tables);
  const Bags& bags = batch.bags();
  const Sums sums = read_sums(call, sum_dtype, tables);
  const Output out(call, out_object, batch.output_shape(tables.output_columns),
                   read_dtype(call, {out_dtype, "out_dtype"}).value_or(tables.dtype));

  if (!return_transpose) {
    call.run([&] { return forward_scratch_bytes(tables, bags); },
             [&](const auto& device) { forward(device, tables, bags, out.matrix(), sums); });
    return out.written();
  }
  BoundTransposed t(call, batch, tables);
  t.width = tables.output_columns;
  t.table_type = tables.dtype;
  const auto attempt = [&] {
    call.run([&] { return forward_and_transpose_scratch_bytes(tables, bags); },
             [&](const auto& device) {
               t.transposed = forward_and_transpose(device, tables, bags, out.matrix(),
                                                    t.storage.bytes(), sums);
             });
  };
  if (tables.dynamic) {
    admit_with_room(call, held, count_entries(bags, tables.feature_count(), given.lengths),
                    attempt);
  } else {
    attempt();
  }
  t.mark_made(call);
  return nb::make_tuple(out.written(), nb::cast(std::move(t)));
}

}  // namespace

void bind_forward(nb::module_& module) { define(module, "forward", call_forward); }

}  // namespace cuembed::python

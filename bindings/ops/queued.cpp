// What cuembed.torch does with a gradient that is still an output's gradient and a transpose: it
// scales it, adds several up, and counts its rows. `set` is None for a lone table.
#include <algorithm>
#include <vector>

#include "cuembed/table_set.hpp"
#include "ops/operations.hpp"
#include "ops/transposed.hpp"
#include "tables/tables.hpp"

namespace cuembed::python {
namespace {

/// The same transpose with `factor`, a float64 number on its device, in place of any earlier one.
BoundTransposed scale_transposed(nb::handle frameworks, const BoundTransposed& t,
                                 nb::handle factor) {
  const Argument storage{t.storage.object(), "t"};
  Call call("backward", frameworks, {storage}, nb::none());
  t.use_in(call);
  BoundTransposed scaled(call, call.import(storage, call.framework_of(storage)), t);
  scaled.factor = read_weights(call, factor);
  call.require(scaled.factor.size() == 1 && scaled.factor.float_type() == DType::float64,
               "the factor is not one float64");
  scaled.transposed = detail::TransposedAccess::scaled(
      t.transposed, static_cast<const double*>(scaled.factor.data()));
  if (call.device().on_gpu()) call.finish();
  scaled.mark_made(call);
  return scaled;
}

/// One transpose for the lookups' output gradients, of type `dtype`, one below the other.
BoundTransposed merge_transposed(nb::handle frameworks, nb::handle set_object,
                                 const nb::list& given, nb::handle dtype) {
  const auto& first = nb::cast<const BoundTransposed&>(given[0]);
  Call call("transpose", frameworks, {{first.storage.object(), "t"}}, nb::none());
  const auto* set = bound_as<BoundTables>(set_object);
  if (set != nullptr) set->use_in(call);
  std::vector<Transposed> all;
  // A dynamic table may have grown between the lookups.
  std::int64_t rows = 0;
  for (const nb::handle each : given) {
    const auto& t = nb::cast<const BoundTransposed&>(each);
    t.use_in(call);
    all.push_back(t.transposed);
    rows = std::max(rows, t.transposed.num_rows());
  }
  const detail::Tables lone = detail::Tables::of_shape(rows, 1);
  const detail::Tables& tables = set != nullptr ? set->description() : lone;
  const detail::MergedBatch batch(tables, all,
                                  read_dtype(call, {dtype, "dtype"}).value_or(DType::float32));
  detail::Arena arena;
  detail::lay_out_transposed(arena, batch.lookups, batch.shape);
  BoundTransposed merged(call, call.allocate_bytes(arena.bytes_needed()), first);
  merged.leading_shape = {batch.shape.output_rows};
  call.run([&] { return detail::cuda::merge_scratch(tables, batch); },
           [&](const auto& device) {
             merged.transposed =
                 detail::run_merge(device, tables, all, batch, merged.storage.bytes());
           });
  merged.mark_made(call);
  return merged;
}

/// The most distinct rows of any table, or None if the batch was bad. On a GPU it waits.
nb::object most_rows(nb::handle frameworks, const BoundTransposed& t) {
  Call call("backward", frameworks, {{t.storage.object(), "t"}}, nb::none());
  t.use_in(call);
  if (t.summary(call).faulty != 0) return nb::none();
  const detail::SmallVector<std::int64_t> counts = t.distinct_rows(call);
  return nb::int_(*std::max_element(counts.begin(), counts.end()));
}

}  // namespace

void bind_queued(nb::module_& module) {
  define(module, "scaled", scale_transposed);
  define(module, "merged", merge_transposed);
  define(module, "most_rows", most_rows);
}

}  // namespace cuembed::python

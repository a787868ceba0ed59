#include "ops/transposed.hpp"

#include "cuembed/table_set.hpp"
#include "dynamic/table.hpp"
#include "tables/quantized.hpp"

namespace cuembed::python {

void check_transposable(const Call& call, const detail::Tables& tables) {
  check_trainable(call, tables);
  check_sortable(call, tables.total_rows);
}

BoundTransposed::BoundTransposed(Call& call, const Batch& batch, const detail::Tables& tables)
    : storage(call.allocate_bytes(transposed_bytes(tables, batch.bags()))),
      device(call.device()),
      leading_shape(batch.leading_shape()),
      stream_(call.stream()) {
  if (batch.weights() || batch.mode() == Mode::mean) {
    weight_type = wide_type(batch.weights().float_type().value_or(DType::float32));
  }
}

BoundTransposed::BoundTransposed(Call& call, Array own_storage, const BoundTransposed& like)
    : storage(std::move(own_storage)),
      device(call.device()),
      leading_shape(like.leading_shape),
      width(like.width),
      table_type(like.table_type),
      weight_type(like.weight_type),
      stream_(call.stream()) {}

void BoundTransposed::mark_made(const Call& call) {
  if (device.on_gpu() && !call.is_capturing()) made_.emplace(stream_);
}

void BoundTransposed::use_in(Call& call) const {
  if (device != call.device()) {
    call.fail(PyExc_ValueError, "t is on device ", device.text(), ", but the other arrays are on ",
              call.device().text());
  }
  lease_dynamic(call, detail::TransposedAccess::shape(transposed).dynamic);
  if (!device.on_gpu()) return;
  call.order_with("t", call.framework_of({storage.object(), "t"}));
  if (call.is_capturing()) return;
  if (made_) made_->order_before(call.stream());
  if (call.stream() == stream_) return;
  call.keep_until_done(storage);
  if (factor) call.keep_until_done(factor);
}

void BoundTransposed::check_made_for(const Call& call, const detail::Tables& tables) const {
  if (!tables.is_set()) return check_made_for_lone_table(call);
  const std::uint64_t own = detail::TransposedAccess::shape(transposed).fingerprint;
  call.require(own != 0, "t was made for a single table, not a set: get one from the TableSet");
  call.require(own == tables.fingerprint, "t was made for a set with other shapes or features");
}

void BoundTransposed::check_made_for_lone_table(const Call& call) const {
  call.require(detail::TransposedAccess::shape(transposed).fingerprint == 0,
               "t was made for a set of tables (a TableSet), not a single one");
}

void BoundTransposed::check_gradient(const Call& call, const Array& gradient,
                                     std::int64_t output_width) const {
  Shape expected;
  expected.reserve(leading_shape.size() + 1);
  expected = leading_shape;
  expected.push_back(output_width);
  check_shape(call, "grad_output", gradient, expected);
}

TransposeSummary BoundTransposed::summary(const Call& call) const {
  TransposeSummary found{};
  call.read(&found, transposed.summary(), sizeof(found));
  return found;
}

detail::SmallVector<std::int64_t> BoundTransposed::distinct_rows(const Call& call) const {
  if (transposed.table_starts() == nullptr) return {summary(call).distinct_rows};
  std::vector<TableStart> starts(detail::TransposedAccess::shape(transposed).tables + 1);
  call.read(starts.data(), transposed.table_starts(), starts.size() * sizeof(TableStart));
  detail::SmallVector<std::int64_t> counts;
  for (std::size_t i = 1; i < starts.size(); ++i) {
    counts.push_back(starts[i].rows_before - starts[i - 1].rows_before);
  }
  return counts;
}

}  // namespace cuembed::python

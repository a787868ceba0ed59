#include "ops/snapshot.hpp"

#include "cuembed/table_set.hpp"
#include "cuembed/transpose.hpp"

namespace cuembed::python {

Snapshot::Snapshot(Call& call, const Batch& batch, const Array& table)
    : place(call.place()), leading_shape(batch.leading_shape()), stream_(call.stream()) {
  if (table) {
    width = table.extent(1);
    table_type = table.float_type();
  }
  if (batch.weights() || batch.mode() == Mode::mean) {
    const bool is_wide = batch.weights().float_type() == DType::float64;
    weight_type = is_wide ? DType::float64 : DType::float32;
  }
  storage = call.allocate_bytes(transposed_bytes(batch.bags(), batch.mode(), width.value_or(0)));
}

Snapshot::Snapshot(Call& call, const Batch& batch, const detail::Tables& tables)
    : storage(call.allocate_bytes(transposed_bytes(tables, batch.bags()))),
      place(call.place()),
      leading_shape(batch.leading_shape()),
      stream_(call.stream()) {}

void Snapshot::mark_made(const Call& call) {
  if (place.on_gpu() && !call.is_capturing()) made_.emplace(stream_);
}

void Snapshot::lend_to(Call& call) const {
  if (place != call.place()) {
    call.fail(PyExc_ValueError, "t is on device ", place.text(), ", but the other arrays are on ",
              call.place().text());
  }
  if (!place.on_gpu()) return;
  call.involve("t", call.framework_of({storage.object(), "t"}));
  if (call.is_capturing()) return;
  if (made_) made_->order_before(call.stream());
  if (call.stream() != stream_) call.keep_until_done(storage);
}

void Snapshot::check_made_for(const Call& call, const detail::Tables* tables) const {
  const std::uint64_t own = detail::TransposedAccess::shape(transposed).fingerprint;
  if (tables == nullptr) {
    return call.require(own == 0, "t was made for a set of tables (a TableSet), not a single one");
  }
  call.require(own != 0, "t was made for a single table, not a set: get one from the TableSet");
  call.require(own == (*tables).fingerprint, "t was made for a set with other shapes or features");
}

void Snapshot::check_gradient(const Call& call, const Array& gradient,
                              std::int64_t output_width) const {
  Shape expected = leading_shape;
  expected.push_back(output_width);
  check_shape(call, "grad_output", gradient, expected);
}

TransposeSummary Snapshot::summary(const Call& call) const {
  TransposeSummary found{};
  call.read(&found, transposed.summary(), sizeof(found));
  return found;
}

}  // namespace cuembed::python

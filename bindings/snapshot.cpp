#include "snapshot.hpp"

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

TransposeSummary Snapshot::summary(const Call& call) const {
  TransposeSummary found{};
  call.read(&found, transposed.summary(), sizeof(found));
  return found;
}

}  // namespace cuembed::python

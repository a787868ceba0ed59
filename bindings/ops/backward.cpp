#include "cuembed/backward.hpp"

#include "ops/compressed.hpp"
#include "ops/operations.hpp"
#include "ops/snapshot.hpp"
#include "runtime/write_lock.hpp"

namespace cuembed::python {
namespace {

/// What the full and the compressed form share.
struct Backward {
  Backward(nb::handle frameworks, nb::handle grad_output, const Snapshot& snapshot, nb::handle out,
           nb::handle out_dtype, nb::handle stream)
      : call("backward", frameworks,
             {{grad_output, "grad_output"}, {out, "out"}, {snapshot.storage.object(), "t"}},
             stream),
        t(snapshot),
        gradient(read_gradient(call, grad_output)) {
    t.check_made_for(call);
    t.lend_to(call);
    check_gradient_shape();
    rows = gradient.matrix();
    check_width(call, "grad_output", rows.width);
    // A list has no type of its own.
    const bool is_array = static_cast<bool>(call.framework_of({grad_output, "grad_output"}));
    const DType source = is_array ? rows.dtype : t.table_type.value_or(DType::float32);
    result_type = read_dtype(call, {out_dtype, "out_dtype"}).value_or(source);
  }

  void check_gradient_shape() const {
    if (gradient.ndim() == 0 || gradient.extent(gradient.ndim() - 1) == 0) {
      call.fail(PyExc_ValueError, "grad_output has shape ", to_text(gradient.shape()),
                ", expected ", to_text(t.leading_shape), " and then a width of 1 or more");
    }
    t.check_gradient(call, gradient, t.width.value_or(gradient.extent(gradient.ndim() - 1)));
  }

  template <class Operation>
  void run(const Operation& operation) {
    call.run([&] { return backward_scratch_bytes(rows, t.transposed.nnz()); },
             with_typed(rows, operation));
  }

  Call call;
  const Snapshot& t;
  Array gradient;
  InMatrix rows;
  DType result_type;
};

nb::object call_backward(nb::handle frameworks, nb::handle grad_output, const Snapshot& t,
                         nb::handle out_object, bool accumulate, nb::handle out_dtype,
                         nb::handle stream) {
  Backward pass(frameworks, grad_output, t, out_object, out_dtype, stream);
  const Output out(pass.call, out_object, {t.transposed.num_rows(), pass.rows.width},
                   pass.result_type);
  pass.run([&](const auto& device, auto typed) {
    if (!accumulate) return backward(device, typed, t.transposed, out.matrix());
    const WriteLock lock(AddressRange().include(out.matrix()));
    backward_accumulate(device, typed, t.transposed, out.matrix());
  });
  return out.written();
}

nb::tuple call_backward_compressed(nb::handle frameworks, nb::handle grad_output, const Snapshot& t,
                                   nb::handle capacity, nb::handle out_dtype, nb::handle stream) {
  Backward pass(frameworks, grad_output, t, nb::none(), out_dtype, stream);
  Call& call = pass.call;
  Compressed result(call);
  const std::optional<std::int64_t> given = read_capacity(call, capacity);
  const CompressedGrad grad = result.allocate(call, given ? *given : t.summary(call).distinct_rows,
                                              pass.rows.width, pass.result_type);
  pass.run([&](const auto& device, auto typed) {
    backward_compressed(device, typed, t.transposed, grad);
  });
  return result.parts();
}

}  // namespace

void bind_backward(nb::module_& module) {
  define(module, "backward", call_backward);
  define(module, "backward_compressed", call_backward_compressed);
}

}  // namespace cuembed::python

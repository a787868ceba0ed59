#include "ops/compressed.hpp"
#include "ops/operations.hpp"
#include "ops/snapshot.hpp"
#include "runtime/write_lock.hpp"
#include "tables/tables.hpp"

namespace cuembed::python {
namespace {

/// What the full and the compressed form share.
struct SetBackward {
  SetBackward(nb::handle frameworks, const Tables& set, nb::handle grad_output,
              const Snapshot& snapshot, nb::handle out_dtype, nb::handle stream)
      : call("backward", frameworks, {set.guide({grad_output, "grad_output"}), set.leader()},
             stream),
        tables(set),
        t(snapshot),
        gradient(read_gradient(call, grad_output)) {
    tables.check_trainable(call);
    tables.lend_to(call);
    t.check_made_for(call, tables.layout());
    t.lend_to(call);
    t.check_gradient(call, gradient, tables.output_width());
    // A list has no type of its own.
    const bool is_array = static_cast<bool>(call.framework_of({grad_output, "grad_output"}));
    result_type = read_dtype(call, {out_dtype, "out_dtype"})
                      .value_or(is_array ? gradient.matrix().dtype : tables.dtype());
  }

  /// Runs `operation(device, set, gradient)`, with both in their types.
  template <class Operation>
  void run(const Operation& operation) {
    const InMatrix rows = gradient.matrix();
    call.run([&] { return backward_scratch_bytes(*tables.layout(), rows, t.transposed.nnz()); },
             with_typed(rows, [&](const auto& device, auto typed) {
               operation(device, tables.description(), typed);
             }));
  }

  Call call;
  const Tables& tables;
  const Snapshot& t;
  Array gradient;
  DType result_type;
};

nb::list call_backward(nb::handle frameworks, const Tables& tables, nb::handle grad_output,
                       const Snapshot& t, const nb::list& out_objects, bool accumulate,
                       nb::handle out_dtype, nb::handle stream) {
  SetBackward pass(frameworks, tables, grad_output, t, out_dtype, stream);
  std::vector<Output> outs;
  std::vector<OutMatrix> grads;
  for (const Tables::Table& table : tables.all()) {
    const std::string name = "out for " + table.label;
    outs.emplace_back(pass.call, out_objects[outs.size()],
                      Shape{table.matrix.rows, table.matrix.width}, pass.result_type, name.c_str());
    grads.push_back(outs.back().matrix());
    if (grads.back().dtype != grads[0].dtype) {
      pass.call.fail(PyExc_TypeError, name, " has type ", name_of(grads.back().dtype),
                     ", expected ", name_of(grads[0].dtype), " as the first has");
    }
  }
  pass.run([&](const auto& device, const auto& set, auto typed) {
    if (!accumulate) return backward(device, set, typed, t.transposed, grads);
    AddressRange written;
    for (const OutMatrix& grad : grads) written.include(grad);
    const WriteLock lock(written);
    backward_accumulate(device, set, typed, t.transposed, grads);
  });
  nb::list results;
  for (const Output& out : outs) results.append(out.written());
  return results;
}

/// Each table's capacity, or else its count. One wait serves all.
std::vector<std::int64_t> read_slots(const Call& call, const Snapshot& t,
                                     const nb::list& capacities) {
  std::vector<std::int64_t> slots;
  std::vector<TableStart> starts;
  for (const nb::handle capacity : capacities) {
    const std::optional<std::int64_t> given = read_capacity(call, capacity);
    if (!given && starts.empty()) {
      starts.resize(capacities.size() + 1);
      call.read(starts.data(), t.transposed.table_starts(), starts.size() * sizeof(TableStart));
    }
    const std::size_t i = slots.size();
    slots.push_back(given ? *given : starts[i + 1].rows_before - starts[i].rows_before);
  }
  return slots;
}

nb::list call_backward_compressed(nb::handle frameworks, const Tables& tables,
                                  nb::handle grad_output, const Snapshot& t,
                                  const nb::list& capacities, nb::handle out_dtype,
                                  nb::handle stream) {
  SetBackward pass(frameworks, tables, grad_output, t, out_dtype, stream);
  std::vector<Compressed> arrays;
  while (arrays.size() < tables.all().size()) arrays.emplace_back(pass.call);
  std::vector<CompressedGrad> grads;
  for (const std::int64_t slots : read_slots(pass.call, t, capacities)) {
    const std::size_t i = grads.size();
    grads.push_back(
        arrays[i].allocate(pass.call, slots, tables.all()[i].matrix.width, pass.result_type));
  }
  pass.run([&](const auto& device, const auto& set, auto typed) {
    backward_compressed(device, set, typed, t.transposed, grads);
  });
  nb::list results;
  for (const Compressed& result : arrays) results.append(result.parts());
  return results;
}

}  // namespace

void bind_set_backward(nb::module_& module) {
  define(module, "set_backward", call_backward);
  define(module, "set_backward_compressed", call_backward_compressed);
}

}  // namespace cuembed::python

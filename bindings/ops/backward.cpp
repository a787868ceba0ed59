// Each function here takes a table set, or None for a lone table, and gives a result for each
// table.
#include "cuembed/table_set.hpp"
#include "ops/operations.hpp"
#include "ops/transposed.hpp"
#include "tables/tables.hpp"

namespace cuembed::python {
namespace {

using detail::GradForm;
using Grads = detail::SmallVector<CompressedGrad>;

/// What the full and the compressed form share.
struct Backward {
  Backward(nb::handle frameworks, nb::handle set_object, nb::handle grad_output,
           const BoundTransposed& transposed, nb::handle first_out, nb::handle out_dtype,
           nb::handle stream)
      : set(bound_as<BoundTables>(set_object)),
        t(transposed),
        call(start_call(frameworks, {grad_output, "grad_output"}, first_out, stream)),
        gradient(read_gradient(call, grad_output)) {
    if (set != nullptr) {
      check_trainable(call, set->description());
      set->use_in(call);
      t.check_made_for(call, set->description());
    } else {
      t.check_made_for_lone_table(call);
    }
    t.use_in(call);
    if (set == nullptr) describe_lone_table();
    t.check_gradient(call, gradient, tables().output_columns);
    // A list has no type of its own.
    const bool is_array = static_cast<bool>(call.framework_of({grad_output, "grad_output"}));
    const DType table_type =
        set != nullptr ? set->description().dtype : t.table_type.value_or(DType::float32);
    result_type = read_dtype(call, {out_dtype, "out_dtype"})
                      .value_or(is_array ? gradient.floats().dtype : table_type);
  }

  Call start_call(nb::handle frameworks, Argument input, nb::handle out, nb::handle stream) const {
    if (set != nullptr) return set->start_call("backward", frameworks, input, stream);
    return {"backward", frameworks, {input, {out, "out"}, {t.storage.object(), "t"}}, stream};
  }

  /// A lone table is not passed, so its shape comes from the transpose and the gradient.
  void describe_lone_table() {
    const std::int64_t width = gradient.ndim() > 0 ? gradient.extent(gradient.ndim() - 1) : 0;
    if (width == 0) {
      call.fail(PyExc_ValueError, "grad_output has shape ", to_text(gradient.shape()),
                ", expected ", to_text(t.leading_shape), " and then a width of 1 or more");
    }
    check_width(call, "grad_output", width);
    lone = detail::Tables::of_shape(t.transposed.num_rows(), t.width.value_or(width));
  }

  const detail::Tables& tables() const { return lone ? *lone : set->description(); }

  void run(const Grads& grads, GradForm form) {
    const InMatrix rows = gradient.matrix();
    const auto scratch_bytes = [&] {
      return backward_scratch_bytes(tables(), rows, t.transposed.nnz());
    };
    call.run(scratch_bytes, [&](const auto& device) {
      std::optional<WriteLock> lock;
      if (form == GradForm::accumulated) {
        AddressRange written;
        for (const CompressedGrad& grad : grads) written.include(grad.values);
        lock.emplace(written);
      }
      with_typed(rows, [&](auto typed) {
        detail::run_backward<detail::AnyTraits>(device, tables(), typed, t.transposed, grads, form);
      });
    });
  }

  const BoundTables* set;
  const BoundTransposed& t;
  Call call;
  Array gradient;
  std::optional<detail::Tables> lone;
  DType result_type;
};

nb::tuple call_backward(nb::handle frameworks, nb::handle set, nb::handle grad_output,
                        const BoundTransposed& t, const nb::tuple& out_objects, bool accumulate,
                        nb::handle out_dtype, nb::handle stream) {
  Backward pass(frameworks, set, grad_output, t, out_objects[0], out_dtype, stream);
  std::vector<Output> outs;
  outs.reserve(pass.tables().tables.size());
  Grads grads;
  for (const detail::TableInfo& table : pass.tables().tables) {
    const std::size_t i = outs.size();
    const std::string name = pass.lone ? "out" : "out for " + pass.set->all()[i].label;
    outs.emplace_back(pass.call, out_objects[i], Shape{table.matrix.rows, table.matrix.width},
                      pass.result_type, name.c_str());
    grads.push_back({nullptr, outs[i].matrix()});
  }
  pass.run(grads, accumulate ? GradForm::accumulated : GradForm::full);
  return tuple_of(outs, [](const Output& out) { return out.written(); });
}

/// Gives the first five arguments of each `SparseGrad`.
nb::tuple call_backward_compressed(nb::handle frameworks, nb::handle set, nb::handle grad_output,
                                   const BoundTransposed& t, const nb::tuple& capacities,
                                   nb::handle out_dtype, nb::handle stream) {
  Backward pass(frameworks, set, grad_output, t, nb::none(), out_dtype, stream);
  Call& call = pass.call;
  struct Arrays {
    Array rows, values, count, faulty;
    std::int64_t num_rows = 0;
  };
  std::vector<Arrays> arrays(pass.tables().tables.size());
  // These need no count, so they are allocated before the wait for it.
  for (Arrays& own : arrays) {
    own.count = call.allocate({}, "index");
    own.faulty = call.allocate({}, "int32");
  }
  detail::SmallVector<std::int64_t> counts;
  Grads grads;
  for (auto& [rows, values, count, faulty, num_rows] : arrays) {
    const std::size_t i = grads.size();
    const std::optional<std::int64_t> capacity = read_capacity(call, capacities[i]);
    if (!capacity && counts.size() == 0) counts = t.distinct_rows(call);
    const std::int64_t size = capacity ? *capacity : counts[i];
    const OutMatrix table = pass.tables().tables[i].matrix;
    rows = call.allocate({size}, "index");
    values = call.allocate({size, table.width}, name_of(pass.result_type));
    grads.push_back({rows.integers(), values.matrix(), count.integers(),
                     static_cast<std::int32_t*>(faulty.data())});
    num_rows = table.rows;
  }
  pass.run(grads, GradForm::compressed);
  return tuple_of(arrays, [](const Arrays& own) {
    return nb::make_tuple(own.rows.object(), own.values.object(), own.count.object(),
                          own.faulty.object(), own.num_rows);
  });
}

/// A float64 array with the sum of the squares of each table's gradient.
nb::object call_squared_norms(nb::handle frameworks, nb::handle set, nb::handle grad_output,
                              const BoundTransposed& t) {
  Backward pass(frameworks, set, grad_output, t, nb::none(), nb::none(), nb::none());
  const detail::Tables& tables = pass.tables();
  const InMatrix rows = pass.gradient.matrix();
  const Array out = pass.call.allocate({tables.table_count()}, "float64");
  pass.call.run(
      [&] { return detail::cuda::squared_norms_scratch(tables, rows, t.transposed.nnz()); },
      [&](const auto& device) {
        with_typed(rows, [&](auto typed) {
          detail::run_squared_norms(device, tables, typed, t.transposed,
                                    static_cast<double*>(out.data()));
        });
      });
  return out.object();
}

}  // namespace

void bind_backward(nb::module_& module) {
  define(module, "backward", call_backward);
  define(module, "backward_compressed", call_backward_compressed);
  define(module, "squared_norms", call_squared_norms);
}

}  // namespace cuembed::python

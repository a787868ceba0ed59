#include "support/device_set.hpp"

namespace cuembed::test {
namespace {

std::vector<OutMatrix> views_of(const std::vector<DeviceMatrix>& matrices) {
  std::vector<OutMatrix> views;
  views.reserve(matrices.size());
  for (const DeviceMatrix& matrix : matrices) views.push_back(matrix.view());
  return views;
}

std::vector<Dense> read_all(const std::vector<DeviceMatrix>& matrices) {
  std::vector<Dense> values;
  values.reserve(matrices.size());
  for (const DeviceMatrix& matrix : matrices) values.push_back(matrix.read());
  return values;
}

std::vector<DeviceMatrix> guarded(Where where, const std::vector<Dense>& values) {
  std::vector<DeviceMatrix> matrices;
  matrices.reserve(values.size());
  for (const Dense& matrix : values) matrices.push_back(DeviceMatrix::guarded(where, matrix));
  return matrices;
}

template <class T>
Matrix<const T> in_type_of(const TableSet<T>& /*set*/, InMatrix matrix) {
  return matrix.as<T>();
}

/// Zeros, aligned to 16 bytes and no more.
Dense first_state(const AnyRule& any, const detail::Tables& layout) {
  const auto floats = std::visit([&](const auto& rule) { return state_floats(rule, layout); }, any);
  return {1, floats, Numbers(floats), {DType::float32, 0, 4}};
}

}  // namespace

/// Calls `call(device, set)`.
template <class F>
void DeviceSet::run(std::size_t scratch_bytes, const F& call) const {
  std::visit(
      [&](const auto& set) {
        backend_.run(scratch_bytes, [&](const auto& device) { call(device, set); });
      },
      view_);
  storage_.check_guards();
}

/// Calls `call(device, set, gradient)`, where the gradient is float32 or has the tables' type.
template <class F>
void DeviceSet::run_on_gradient(std::size_t scratch_bytes, InMatrix gradient, const F& call) const {
  run(scratch_bytes, [&](const auto& device, const auto& set) {
    if (gradient.dtype == DType::float32) return call(device, set, gradient.as<float>());
    ASSERT_EQ(gradient.dtype, format_.dtype);
    call(device, set, in_type_of(set, gradient));
  });
}

template <class F>
void DeviceSet::run_backward(const Dense& grad_output, const OwnedTransposed& owned,
                             const F& call) const {
  const DeviceMatrix input(backend_.where, grad_output);
  run_on_gradient(backward_scratch_bytes(layout(), input.view(), owned.t.nnz()), input.view(),
                  call);
}

DeviceSet::DeviceSet(const Backend& backend, const Model& model)
    : backend_(backend),
      format_(model.tables[0].format),
      tables_(guarded(backend.where, model.tables)),
      storage_(Memory::workspace(backend.where,
                                 table_set_bytes(model.tables.size(), model.features.size()))),
      view_(describe(model.features)) {}

DeviceSet::AnySet DeviceSet::describe(const std::vector<Feature>& features) const {
  std::optional<AnySet> result;
  detail::with_dtype(format_.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    std::vector<Matrix<T>> typed;
    typed.reserve(tables_.size());
    for (const DeviceMatrix& table : tables_) typed.push_back(table.as<T>());
    backend_.run(0, [&](const auto& device) {
      result = TableSet<T>(device, typed, features, storage_.buffer());
    });
  });
  return result.value();  // NOLINT(bugprone-unchecked-optional-access): the call has set it
}

const detail::Tables& DeviceSet::layout() const {
  return std::visit([](const auto& set) -> const detail::Tables& { return set; }, view_);
}

DeviceMatrix DeviceSet::output_for(const Bags& bags) const {
  return std::visit(
      [&](const auto& set) {
        return DeviceMatrix(backend_.where, set.output_rows(bags), set.output_width(), format_);
      },
      view_);
}

Dense DeviceSet::forward(const Batch& batch) const {
  const DeviceBags bags(backend_.where, batch);
  const DeviceMatrix output = output_for(bags.view);
  run(forward_scratch_bytes(layout(), bags.view), [&](const auto& device, const auto& set) {
    cuembed::forward(device, set, bags.view, output.view());
  });
  return output.read();
}

OwnedTransposed DeviceSet::forward_and_transpose(const Batch& batch) const {
  const DeviceBags bags(backend_.where, batch);
  const DeviceMatrix output = output_for(bags.view);
  OwnedTransposed result{Memory::workspace(backend_.where, transposed_bytes(layout(), bags.view))};
  run(forward_and_transpose_scratch_bytes(layout(), bags.view),
      [&](const auto& device, const auto& set) {
        result.t = cuembed::forward_and_transpose(device, set, bags.view, output.view(),
                                                  result.storage.buffer());
      });
  result.storage.check_guards();
  result.output = output.read();
  return result;
}

OwnedTransposed DeviceSet::transpose(const Batch& batch) const {
  const DeviceBags bags(backend_.where, batch);
  OwnedTransposed result{Memory::workspace(backend_.where, transposed_bytes(layout(), bags.view))};
  run(transpose_scratch_bytes(layout(), bags.view), [&](const auto& device, const auto& set) {
    result.t = cuembed::transpose(device, set, bags.view, result.storage.buffer());
  });
  result.storage.check_guards();
  return result;
}

std::vector<Dense> DeviceSet::backward(const Dense& grad_output,
                                       const OwnedTransposed& owned) const {
  std::vector<DeviceMatrix> outputs;
  for (const OutMatrix& table : views_of(tables_)) {
    outputs.emplace_back(backend_.where, table.rows, table.width, format_);
  }
  run_backward(grad_output, owned, [&](const auto& device, const auto& set, auto typed) {
    cuembed::backward(device, set, typed, owned.t, views_of(outputs));
  });
  return read_all(outputs);
}

std::vector<Dense> DeviceSet::backward_accumulate(const Dense& grad_output,
                                                  const OwnedTransposed& owned,
                                                  const std::vector<Dense>& start) const {
  const std::vector<DeviceMatrix> outputs = guarded(backend_.where, start);
  run_backward(grad_output, owned, [&](const auto& device, const auto& set, auto typed) {
    cuembed::backward_accumulate(device, set, typed, owned.t, views_of(outputs));
  });
  return read_all(outputs);
}

std::vector<Sparse> DeviceSet::backward_compressed(const Dense& grad_output,
                                                   const OwnedTransposed& owned,
                                                   const Integers& capacities) const {
  struct Outputs {
    DeviceIntegers rows;
    DeviceMatrix values;
    DeviceIntegers count;
    DeviceIntegers faulty;
  };
  const Where where = backend_.where;
  std::vector<Outputs> outputs;
  std::vector<CompressedGrad> grads;
  for (std::size_t i = 0; i < capacities.size(); ++i) {
    outputs.push_back({{where, capacities[i], i % 2 == 0},
                       {where, capacities[i], tables_[i].view().width, format_},
                       {where, 1, true},
                       {where, 1, false}});
    const Outputs& own = outputs.back();
    grads.push_back({own.rows.view(), own.values.view(), own.count.view(),
                     static_cast<std::int32_t*>(own.faulty.view().data)});
  }
  run_backward(grad_output, owned, [&](const auto& device, const auto& set, auto typed) {
    cuembed::backward_compressed(device, set, typed, owned.t, grads);
  });
  std::vector<Sparse> result;
  result.reserve(outputs.size());
  for (const Outputs& own : outputs) {
    result.push_back(
        {own.rows.read(), own.values.read(), own.count.read()[0], own.faulty.read()[0] != 0});
  }
  return result;
}

DeviceOptimizer::DeviceOptimizer(const DeviceSet& set, const AnyRule& rule,
                                 std::optional<std::int64_t> seed)
    : set_(set),
      rule_(rule),
      state_(DeviceMatrix::guarded(set.backend_.where, first_state(rule, set.layout()))),
      lr_(set.backend_.where, rows_of({first_lr}, 1, {DType::float64})),
      steps_(set.backend_.where, 1, true) {
  steps_.write({0});
  if (seed) seed_.emplace(set.backend_.where, Integers{*seed}, true);
}

/// Calls `call(device, optimizer, set, gradient)`.
template <class F>
void DeviceOptimizer::run(std::size_t scratch_bytes, InMatrix gradient, const F& call) const {
  set_.run_on_gradient(
      scratch_bytes, gradient, [&](const auto& device, const auto& set, auto typed) {
        std::visit([&](const auto& rule) { call(device, with(rule), set, typed); }, rule_);
      });
}

void DeviceOptimizer::step(const Dense& grad_output, const OwnedTransposed& owned) const {
  const DeviceMatrix input(set_.backend_.where, grad_output);
  const bool is_lone = set_.tables_.size() == 1;
  const OutMatrix table = set_.tables_[0].view();
  run(is_lone ? step_scratch_bytes(table, input.view(), owned.t.nnz())
              : step_scratch_bytes(set_.layout(), input.view(), owned.t.nnz()),
      input.view(), [&](const auto& device, const auto& optimizer, const auto& set, auto typed) {
        if (is_lone) return cuembed::step(device, optimizer, table, typed, owned.t);
        cuembed::step(device, optimizer, set, typed, owned.t);
      });
}

void DeviceOptimizer::apply(const std::vector<Stored>& gradients) const {
  struct Inputs {
    DeviceMatrix values;
    DeviceIntegers rows;
    DeviceIntegers faulty;
  };
  const Where where = set_.backend_.where;
  std::vector<Inputs> inputs;
  std::vector<StoredGrad> grads;
  for (const Stored& stored : gradients) {
    inputs.push_back({{where, stored.values},
                      {where, stored.rows.value_or(Integers{}), inputs.size() % 2 == 0},
                      {where, Integers{stored.faulty ? 1 : 0}, false}});
    const Inputs& own = inputs.back();
    grads.push_back({own.values.view(), stored.rows ? own.rows.input() : nullptr,
                     static_cast<const std::int32_t*>(own.faulty.input().data)});
  }
  run(apply_scratch_bytes(grads), grads[0].values,
      [&](const auto& device, const auto& optimizer, const auto& set, auto typed) {
        using G = std::decay_t<decltype(*typed.data)>;
        if (set_.tables_.size() > 1) return cuembed::apply<G>(device, optimizer, set, grads);
        cuembed::apply<G>(device, optimizer, set_.tables_[0].view(), grads[0]);
      });
}

Trained DeviceOptimizer::read() const {
  return {read_all(set_.tables_), state_.read(), steps_.read()[0]};
}

}  // namespace cuembed::test

#pragma once

#include "cuembed/detail/ops/transpose.hpp"

namespace cuembed::detail {

inline void check_made_for(Operation operation, const Transposed& t, std::uint64_t fingerprint) {
  const std::uint64_t own = TransposedAccess::shape(t).fingerprint;
  require(own == fingerprint, operation, "t was made for ",
          own == 0           ? "a single table, not a set"
          : fingerprint == 0 ? "a set of tables, not a single one"
                             : "a set with other shapes or features");
}

/// Checks the gradient of a table of `rows` x `width`.
inline void check_gradient_output(const CompressedGrad& grad, GradForm form, std::int64_t rows,
                                  std::int64_t width, InMatrix grad_output, const Transposed& t) {
  constexpr Operation operation = Operation::backward;
  const bool compressed = form == GradForm::compressed;
  const OutMatrix out = grad.values;
  check_output(operation, "out", out, compressed ? out.rows : rows, width);
  const Region outputs[] = {region("out", out), region("rows", grad.rows, out.rows)};
  for (const Region& output : outputs) {
    check_apart(operation, output, region("grad_output", grad_output));
    check_apart(operation, output, region("t", TransposedAccess::storage(t)));
  }
  if (compressed) {
    require(grad.rows || out.rows == 0, operation, "rows is null");
    check_holds_rows(operation, grad.rows, rows);
    check_apart(operation, outputs[0], outputs[1]);
  }
}

template <class T, class F>
void with_gradient_source(Matrix<const T> grad_output, const TransposedView& transposed,
                          const FeatureMap& map, const F& f) {
  const GradientRows<T> rows{{grad_output}, map};
  transposed.winners != nullptr ? f(WonColumns<T>{rows, transposed.winners, grad_output.width})
                                : f(rows);
}

template <class Device, class T>
void run_backward(const Device& device, Matrix<const T> grad_output, const Transposed& t,
                  const CompressedGrad& grad, GradForm form) {
  using Ctx = Context<Device>;
  constexpr Operation operation = Operation::backward;
  const TransposedView& transposed = TransposedAccess::view(operation, t, Ctx::on_gpu);
  check_made_for(operation, t, 0);
  const std::int64_t width =
      t.mode() == Mode::max ? TransposedAccess::shape(t).output_width : grad_output.width;
  check_shape(operation, "grad_output", grad_output, t.output_rows(), width);
  check_gradient_output(grad, form, t.num_rows(), width, grad_output, t);

  Ctx context(device, operation);
  if (form == GradForm::full) zero_rows(context, grad.values);
  with_gradient_source(grad_output, transposed, {}, [&](const auto& source) {
    gather_reduce(context, RunSegments{transposed, form == GradForm::compressed, grad}, source,
                  Sum<Wide<T>>{}, StoreSum{grad.values, form == GradForm::accumulated});
  });
}

}  // namespace cuembed::detail

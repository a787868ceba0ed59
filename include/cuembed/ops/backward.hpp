#pragma once

#include "cuembed/ops/transpose.hpp"

namespace cuembed::detail {

template <class Device, class T>
void run_backward(const Device& device, Matrix<const T> grad_output, const Transposed& t,
                  const CompressedGrad& grad, GradForm form) {
  using Ctx = Context<Device>;
  constexpr Operation operation = Operation::backward;
  const Runs& runs = TransposedAccess::runs(operation, t, Ctx::on_gpu);
  const bool compressed = form == GradForm::compressed;
  const bool is_max = t.mode() == Mode::max;
  const OutMatrix out = grad.values;
  const std::int64_t width = is_max ? TransposedAccess::winners_width(t) : grad_output.width;
  check_shape(operation, "grad_output", grad_output, t.output_rows(), width);
  check_output(operation, "out", out, compressed ? out.rows : t.num_rows(), width);
  const Region outputs[] = {region("out", out), region("rows", grad.rows, out.rows)};
  for (const Region& output : outputs) {
    check_apart(operation, output, region("grad_output", grad_output));
    check_apart(operation, output, region("t", TransposedAccess::storage(t)));
  }
  if (compressed) {
    require(grad.rows || out.rows == 0, operation, "rows is null");
    check_holds_rows(operation, grad.rows, t);
    check_apart(operation, outputs[0], outputs[1]);
  }

  Ctx context(device, operation);
  if (form == GradForm::full) zero_rows(context, out);
  const RunSegments segments{runs, compressed, grad};
  const StoreSum sink{out, form == GradForm::accumulated};
  if (is_max) {
    gather_reduce(context, segments, WonColumns<T>{grad_output, runs.winners}, Sum<Wide<T>>{},
                  sink);
  } else {
    gather_reduce(context, segments, MatrixRows<T>{grad_output}, Sum<Wide<T>>{}, sink);
  }
}

}  // namespace cuembed::detail

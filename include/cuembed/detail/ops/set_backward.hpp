#pragma once

#include <vector>

#include "cuembed/detail/engine/parts.hpp"
#include "cuembed/detail/ops/backward.hpp"

namespace cuembed::detail {

/// Checks that `t` and the output's gradient are those of a forward on this set.
inline void check_set_gradient(Operation operation, const SetFacts& set, InMatrix grad_output,
                               const Transposed& t) {
  check_made_for(operation, t, set.fingerprint);
  require(t.num_rows() == set.total_rows, operation, "t was made for ", t.num_rows(),
          " rows, but the table has ", set.total_rows);
  const std::int64_t width = TransposedAccess::shape(t).output_width;
  require(t.mode() != Mode::max || width == set.output_width, operation,
          "t was made for a width of ", width, ", but the table has ", set.output_width);
  check_shape(operation, "grad_output", grad_output, t.output_rows(), set.output_width);
}

/// Where a bag of the set finds its gradient.
inline FeatureMap feature_map(const SetFacts& set, const Transposed& t) {
  return {set.has(Mode::concat) ? nullptr : set.view.features, Divisor(t.output_rows())};
}

template <class Source>
struct GradientParts {
  SetView set;
  TransposedView transposed;
  Source source;
  const CompressedGrad* grads;
  GradForm form;

  CUEMBED_HD Part<RunSegments, Source, StoreSum> operator()(int table) const {
    const CompressedGrad grad = grads[table];
    return {{transposed, form == GradForm::compressed, grad,
             transposed.of_table(table, set.tables[table].first_row)},
            source.with_width(grad.values.width),
            {grad.values, form == GradForm::accumulated}};
  }

  CUEMBED_HD void done() const {}
};

template <class Device, class T>
void run_set_backward(const Device& device, const SetLayout& layout, Matrix<const T> grad_output,
                      const Transposed& t, const std::vector<CompressedGrad>& grads,
                      GradForm form) {
  using Ctx = Context<Device>;
  constexpr Operation operation = Operation::backward;
  const SetFacts& set = SetAccess::on(operation, layout, Ctx::on_gpu);
  const TransposedView& transposed = TransposedAccess::view(operation, t, Ctx::on_gpu);
  check_set_gradient(operation, set, grad_output, t);
  require(grads.size() == set.tables.size(), operation, "there are ", grads.size(),
          " gradients for ", set.tables.size(), " tables");
  PartsShape shape = table_parts(set, grad_output, transposed.nnz);
  std::vector<Region> outputs;
  for (std::size_t i = 0; i < grads.size(); ++i) {
    const OutMatrix table = set.tables[i].matrix;
    check_gradient_output(grads[i], form, table.rows, table.width, grad_output, t);
    shape.access_width = std::min(shape.access_width, access_width(grads[i].values));
    outputs.push_back(region("a gradient", grads[i].values));
  }
  check_all_apart(operation, outputs);

  Ctx context(device, operation);
  auto* const placed = context.template take<CompressedGrad>(set.table_count());
  upload(context, grads, placed);
  if (form == GradForm::full) zero_gradients(context, grads, placed);
  with_gradient_source(grad_output, transposed, feature_map(set, t), [&](const auto& source) {
    using Parts = GradientParts<std::decay_t<decltype(source)>>;
    gather_reduce_parts(context, Parts{set.view, transposed, source, placed, form}, shape,
                        Sum<Wide<T>>{});
  });
}

}  // namespace cuembed::detail

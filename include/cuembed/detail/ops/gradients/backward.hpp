// The one driver of the tables' gradients, and what it shares with an optimizer's step.
#pragma once

#include <vector>

#include "cuembed/detail/cuda/scratch/operations.hpp"
#include "cuembed/detail/ops/transpose.hpp"

namespace cuembed::detail {

/// Checks that `t` and the output's gradient are those of a forward on these tables.
inline void check_output_gradient(Operation operation, const Tables& tables, InMatrix grad_output,
                                  const Transposed& t) {
  const TransposeShape& shape = TransposedAccess::shape(t);
  require(shape.fingerprint == tables.fingerprint, operation, "t was made for ",
          shape.fingerprint == 0 ? "a single table, not a set"
          : !tables.is_set()     ? "a set of tables, not a single one"
                                 : "a set with other shapes or features");
  require(has_rows_of(t, tables), operation, "t was made for ", t.num_rows(),
          " rows, but the table has ", tables.total_rows);
  require(t.mode() != Mode::max || shape.winner_columns == tables.padded_columns, operation,
          "t was made for a width of ", shape.winner_columns, ", but the table has ",
          tables.output_columns);
  check_shape(operation, "grad_output", grad_output, t.output_rows(), tables.output_columns);
}

/// Calls `f(source, shape)` with the output's gradient as the source that the tables' parts read.
template <class Traits, class Ctx, class T, class F>
void with_gradient_source([[maybe_unused]] Ctx& context, const Tables& tables,
                          Matrix<const T> grad_output, const TransposedView& transposed,
                          const F& f) {
  PartsShape shape = table_parts(tables, dtype_of<T>(), transposed.nnz);
  const bool has_columns = tables.is_set() && tables.mode() != Mode::concat;
  FeatureMap map{has_columns ? tables.view.features : nullptr, Divisor(grad_output.rows)};
  if constexpr (Traits::may_be_set && Ctx::on_gpu) {
    if (cuda::pads_columns(context.tuning.alignment, tables, shape, false, grad_output.rows)) {
      const CopyColumns pad = take_padded(context, tables, grad_output, true);
      for_each(context, pad.calls(), pad);
      grad_output = InMatrix(pad.padded).as<T>();
      map.features = tables.view.padded_features();
      shape.access_limit = access_width(grad_output);
    }
  }
  shape.access_limit = std::min(shape.access_limit, access_width(grad_output));
  const GradientRows<T> rows{{grad_output}, map};
  if (transposed.winners == nullptr) return f(rows, shape);
  f(WonColumns<T>{rows, transposed.winners, tables.padded_columns}, shape);
}

/// The access width that a table's own gradient forces on all the parts. Each part already allows
/// for its table's, so only a gradient that is less aligned than its table sets a limit.
inline int access_limit_of(InMatrix gradient, const TableInfo& table) {
  return access_width(gradient) < table.access_width ? access_width(gradient) : 16;
}

inline void check_table_gradient(const CompressedGrad& grad, GradForm form, InMatrix table,
                                 InMatrix grad_output, const Transposed& t) {
  constexpr Operation operation = Operation::backward;
  const bool compressed = form == GradForm::compressed;
  const OutMatrix out = grad.values;
  check_output(operation, "out", out, compressed ? out.rows : table.rows, table.width);
  const Region outputs[] = {region("out", out), region("rows", grad.rows, out.rows)};
  for (const Region& output : outputs) {
    check_apart(operation, output, region("grad_output", grad_output));
    check_apart(operation, output, region("t", TransposedAccess::storage(t)));
  }
  if (compressed) {
    require(grad.rows || out.rows == 0, operation, "rows is null");
    check_holds_rows(operation, grad.rows, table.rows);
    check_apart(operation, outputs[0], outputs[1]);
  }
}

template <class Source>
struct GradientParts {
  TablesView tables;
  TransposedView transposed;
  Source source;
  const CompressedGrad* grads;
  GradForm form;

  CUEMBED_HD Part<RunSegments, Source, StoreSum> operator()(int number) const {
    const CompressedGrad grad = grads[number];
    const TableInfo table = tables.table(number);
    return {{transposed, form == GradForm::compressed, grad,
             transposed.of_table(number, table.first_row)},
            source.with_width(grad.values.width),
            {grad.values, form == GradForm::accumulated},
            table.access_width};
  }

  CUEMBED_HD void done(int /*number*/) const {}
};

template <class Traits, class Device, class T>
void run_backward(const Device& device, const Tables& tables, Matrix<const T> grad_output,
                  const Transposed& t, const SmallVector<CompressedGrad>& grads, GradForm form) {
  using Ctx = Context<Device>;
  constexpr Operation operation = Operation::backward;
  check_device(operation, tables, Ctx::on_gpu);
  const TransposedView& transposed = TransposedAccess::view(operation, t, Ctx::on_gpu);
  check_output_gradient(operation, tables, grad_output, t);
  require(grads.size() == tables.tables.size(), operation, "there are ", grads.size(),
          " gradients for ", tables.table_count(), " tables");
  require(transposed.stamps == nullptr || (Traits::may_be_dynamic && form == GradForm::compressed),
          operation,
          "a dynamic table's rows have no fixed numbers to store a gradient by; "
          "give t to an optimizer's step");
  int access_limit = 16;
  std::vector<Region> outputs;
  for (std::size_t i = 0; i < grads.size(); ++i) {
    check_table_gradient(grads[i], form, tables.tables[i].matrix, grad_output, t);
    access_limit = std::min(access_limit, access_limit_of(grads[i].values, tables.tables[i]));
    if (tables.is_set()) outputs.push_back(region("a gradient", grads[i].values));
  }
  check_all_apart(operation, std::move(outputs));

  Ctx context(device, operation);
  if constexpr (Traits::may_be_dynamic) {
    if (transposed.stamps != nullptr) follow_rows(context, tables, t);
  }
  const auto reduce = [&](const auto& source, [[maybe_unused]] PartsShape shape) {
    using Parts = GradientParts<std::decay_t<decltype(source)>>;
    if constexpr (Traits::may_be_set) {
      if (tables.is_set()) {
        auto* const uploaded = context.template take<CompressedGrad>(tables.table_count());
        upload(context, grads, uploaded);
        if (form == GradForm::full) zero_gradients(context, grads, uploaded);
        shape.access_limit = std::min(shape.access_limit, access_limit);
        return gather_reduce_parts(context, Parts{tables.view, transposed, source, uploaded, form},
                                   shape, Sum<Wide<T>>{});
      }
    }
    if constexpr (Traits::may_be_lone) {
      // The host can make a lone table's part, which saves the launches that upload and plan.
      const auto part = Parts{tables.view, transposed, source, grads.data(), form}(0);
      if (form == GradForm::full) zero_unnamed_rows(context, grads[0].values, transposed);
      gather_reduce(context, part.segments, part.source, Sum<Wide<T>>{}, part.sink);
    }
  };
  with_gradient_source<Traits>(context, tables, grad_output, transposed, reduce);
}

}  // namespace cuembed::detail

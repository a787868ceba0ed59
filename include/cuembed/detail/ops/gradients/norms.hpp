// The squared 2-norm of each of a set's gradients, without storing them. A backward pass keeps only
// the squares of each row, which are then added up table by table.
#pragma once

#include "cuembed/detail/ops/gradients/backward.hpp"

namespace cuembed::detail {

template <class T>
struct SquaresParts {
  TablesView tables;
  TransposedView transposed;
  GradientRows<T> source;
  NormScratch scratch;

  CUEMBED_HD Part<RunSegments, GradientRows<T>, AddSquares> operator()(int number) const {
    const TableInfo table = tables.table(number);
    return {{transposed, false, {}, transposed.of_table(number, table.first_row), true},
            source.with_width(table.matrix.width),
            {scratch.squares},
            table.access_width};
  }

  CUEMBED_HD void done(int number) const {
    if (number == 0) scratch.offsets[0] = 0;
    scratch.offsets[number + 1] = transposed.table_starts[number + 1].entries_before;
  }
};

template <class Device, class T>
void run_squared_norms(const Device& device, const Tables& tables, Matrix<const T> grad_output,
                       const Transposed& t, double* out) {
  using Ctx = Context<Device>;
  constexpr Operation operation = Operation::backward;
  check_device(operation, tables, Ctx::on_gpu);
  const TransposedView& transposed = TransposedAccess::view(operation, t, Ctx::on_gpu);
  check_output_gradient(operation, tables, grad_output, t);
  require(tables.is_set() && t.mode() != Mode::max, operation,
          "norms are for a set without mode max");

  Ctx context(device, operation);
  if (transposed.stamps != nullptr) follow_rows(context, tables, t);
  const auto clear = [&](double* numbers, std::int64_t count) {
    zero_rows(context, {numbers, DType::float64, 1, count, count});
  };
  if (transposed.nnz == 0) return clear(out, tables.table_count());
  const NormScratch scratch = take_norm_scratch(context, tables, transposed.nnz);
  clear(scratch.squares, transposed.nnz);
  const auto reduce = [&]([[maybe_unused]] const auto& source,
                          [[maybe_unused]] const PartsShape& shape) {
    if constexpr (std::is_same_v<decltype(source), const GradientRows<T>&>) {
      gather_reduce_parts(context, SquaresParts<T>{tables.view, transposed, source, scratch}, shape,
                          Sum<Wide<T>>{});
    }
  };
  with_gradient_source<AnyTraits>(context, tables, grad_output, transposed, reduce);
  sum_bags(context, scratch.entries_by_table(tables, transposed.bags), scratch.squares,
           {scratch.entry_counts, out});
}

}  // namespace cuembed::detail

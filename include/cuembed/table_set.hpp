/// Many tables, of different rows and widths, in a number of launches that does not grow with them.
///
/// A batch has one bag for each feature and sample, feature-major: bag `f * batch + b` is feature f
/// of sample b. So `bags.batch()` is `features * batch`, in any of the three layouts. The output
/// has a row for each sample, with the features' results side by side. Under `Mode::concat` it has
/// a row for each index instead; such a set takes fixed or CSR bags, to tell the features apart.
///
/// Errors are as in forward.hpp, and a bad index is reported with its feature.
#pragma once

#include <vector>

#include "cuembed/detail/cuda/scratch/set_scratch.hpp"
#include "cuembed/detail/ops/declarations.hpp"

#if !defined(CUEMBED_PRECOMPILED)
#include "cuembed/detail/ops/set_backward.hpp"
#include "cuembed/detail/ops/set_forward.hpp"
#endif

namespace cuembed {

/// The storage of a `TableSet`, on either device.
inline std::size_t table_set_bytes(std::size_t tables, std::size_t features) {
  detail::Arena arena;
  detail::lay_out_set(arena, tables, features);
  return arena.bytes_needed();
}

template <class T>
class CachedTable;

/// A `Matrix<T>` or a `CachedTable<T>`.
template <class T>
struct AnyTable : detail::GivenTable {
  AnyTable(Matrix<T> table) : GivenTable(InMatrix(table)) {}
  AnyTable(const CachedTable<T>& table)
      : GivenTable(detail::SetAccess::of(table.layout()).caches[0]) {}
};

/// Views of tables of one type, and the features that look them up. `Feature{table, mode}` names a
/// table by its place in the list. Several may name one table. Either all are `Mode::concat`, over
/// tables of one width, or none is. A transpose takes fewer than 2^32 - 1 rows in all.
template <class T>
class TableSet : public detail::SetLayout {
 public:
  /// Describes the set in `storage`, which has `table_set_bytes` on `device` and must outlive it.
  template <class Device>
  TableSet(const Device& device, const std::vector<Matrix<T>>& tables,
           const std::vector<Feature>& features, Buffer storage)
      : TableSet(device, std::vector<AnyTable<T>>(tables.begin(), tables.end()), features,
                 storage) {}

  /// The same, with `CachedTable`s among the tables.
  template <class Device, class Table = AnyTable<T>>
  TableSet(const Device& device, const std::vector<Table>& tables,
           const std::vector<Feature>& features, Buffer storage)
      : SetLayout(std::vector<AnyTable<T>>(tables.begin(), tables.end()), features) {
    detail::run_place_set(device, *this, storage);
  }

  /// The output's shape.
  std::int64_t output_rows(const Bags& bags) const { return detail::output_rows(*this, bags); }
  std::int64_t output_width() const { return detail::SetAccess::of(*this).output_width; }
};

/// Writes all of `out`. A set with a feature of `Mode::max` takes no weights.
template <class Device, class T>
void forward(const Device& device, const TableSet<T>& tables, const Bags& bags, OutMatrix out,
             Sums sums = Sums::wide) {
  detail::run_set_forward<Device, detail::Element<T>>(device, tables, bags, out, sums, nullptr);
}

/// The storage of a set's transpose, on either device.
inline std::size_t transposed_bytes(const detail::SetLayout& tables, const Bags& bags) {
  return detail::set_transposed_bytes(tables, bags);
}

/// The only way to a transpose if a feature has `Mode::max`.
template <class Device, class T>
Transposed forward_and_transpose(const Device& device, const TableSet<T>& tables, const Bags& bags,
                                 OutMatrix out, Buffer storage, Sums sums = Sums::wide) {
  return detail::run_set_forward<Device, detail::Element<T>>(device, tables, bags, out, sums,
                                                             &storage);
}

/// The result serves only sets with the same shapes and features. Its rows are those of all the
/// tables, one table after another, and `t.table_starts()` says where each table's part begins.
template <class Device, class T>
Transposed transpose(const Device& device, const TableSet<T>& tables, const Bags& bags,
                     Buffer storage) {
  return detail::run_set_transpose(device, tables, bags, storage);
}

// These three are as in backward.hpp, with one gradient for each table, all of one type. On the GPU
// the gradients' addresses travel in launches of 400 tables each (50 before CUDA 12.1).

template <class Device, class T, class G>
void backward(const Device& device, const TableSet<T>& tables, Matrix<G> grad_output,
              const Transposed& t, const std::vector<OutMatrix>& grads) {
  detail::run_set_backward(device, tables, detail::as_input(grad_output), t,
                           detail::without_rows(grads), detail::GradForm::full);
}

template <class Device, class T, class G>
void backward_accumulate(const Device& device, const TableSet<T>& tables, Matrix<G> grad_output,
                         const Transposed& t, const std::vector<OutMatrix>& grads) {
  detail::run_set_backward(device, tables, detail::as_input(grad_output), t,
                           detail::without_rows(grads), detail::GradForm::accumulated);
}

template <class Device, class T, class G>
void backward_compressed(const Device& device, const TableSet<T>& tables, Matrix<G> grad_output,
                         const Transposed& t, const std::vector<CompressedGrad>& grads) {
  detail::run_set_backward(device, tables, detail::as_input(grad_output), t, grads,
                           detail::GradForm::compressed);
}

// The `Cuda::scratch` of these calls. They read only sizes and types.

inline std::size_t forward_scratch_bytes(const detail::SetLayout& tables, const Bags& bags) {
  return detail::cuda::set_scratch(tables, bags, true, false);
}

inline std::size_t forward_and_transpose_scratch_bytes(const detail::SetLayout& tables,
                                                       const Bags& bags) {
  return detail::cuda::set_scratch(tables, bags, true, true);
}

inline std::size_t transpose_scratch_bytes(const detail::SetLayout& tables, const Bags& bags) {
  return detail::cuda::set_scratch(tables, bags, false, true);
}

inline std::size_t backward_scratch_bytes(const detail::SetLayout& tables, InMatrix grad_output,
                                          std::int64_t nnz) {
  return detail::cuda::set_backward_scratch(tables, grad_output, nnz);
}

}  // namespace cuembed

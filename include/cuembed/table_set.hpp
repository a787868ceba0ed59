/// Many tables, of different rows and widths, in a number of launches that does not grow with them.
///
/// A batch has one bag for each feature and sample, feature-major: bag `f * batch + b` is feature f
/// of sample b. So `bags.batch()` is `features * batch`, in any of the three layouts. The output
/// has a row for each sample, with the features' results side by side. Under `Mode::concat` it has
/// a row for each index instead; such a set takes fixed or CSR bags, to tell the features apart.
///
/// Errors are as in forward.hpp, and a bad index is reported with its feature.
#pragma once

#include <type_traits>
#include <vector>

#include "cuembed/backward.hpp"
#include "cuembed/forward.hpp"

#if !defined(CUEMBED_PRECOMPILED)
#include "cuembed/detail/ops/table_set.hpp"
#endif

namespace cuembed {

/// The storage of a `TableSet`, on either device.
inline std::size_t table_set_bytes(std::size_t tables, std::size_t features) {
  detail::Arena arena;
  detail::TablesView view;
  detail::lay_out_set(arena, static_cast<std::int64_t>(tables), static_cast<std::int64_t>(features),
                      view);
  return arena.bytes_needed();
}

/// One table of a `TableSet<T>`: a `Matrix<T>`, a `CachedTable<T>` or a `DynamicTable<T>`.
template <class T>
struct AnyTable : detail::Table {
  AnyTable(Matrix<T> table) : Table(table) {}
  AnyTable(const CachedTable<T>& table) : Table(table) {}
  AnyTable(const DynamicTable<T>& table) : Table(table) {}
};

template <>
struct AnyTable<Quantized> : detail::Table {
  AnyTable(const QuantizedMatrix& table) : Table(table) {}
  // As a template, this needs cached_table.hpp only where it is used.
  template <class T, class = std::enable_if_t<std::is_same_v<T, Quantized>>>
  AnyTable(const CachedTable<T>& table) : Table(table) {}
};

/// A table of any kind and type. It must not be const, since an optimizer may update the set.
template <>
struct AnyTable<void> : detail::Table {
  template <class Given, class = std::enable_if_t<std::is_convertible_v<Given, detail::Table>>>
  AnyTable(const Given& table) : Table(table) {
    static_assert(detail::TraitsOf<Given>::is_writable ||
                      std::is_same_v<typename detail::TraitsOf<Given>::Stored, Quantized>,
                  "use a TableSet<const void> for tables that are only read");
  }
};

template <>
struct AnyTable<const void> : detail::Table {
  using Table::Table;
};

/// Views of tables, and the features that look them up. `Feature{table, mode}` names a table by its
/// index in the list. Several may name one table. Either all are `Mode::concat`, over tables of one
/// width, or none is. A transpose takes fewer than 2^32 - 1 rows in all.
///
/// `padding` gives tables their own `Bags::padding_idx`. The bags of such a set then have none.
///
/// T is the tables' element type. A `TableSet<void>` mixes types and quantized formats, and so
/// compiles the kernels of them all.
template <class T>
class TableSet : public detail::Tables {
  using Plain = std::conditional_t<
      std::is_void_v<T>, AnyTable<T>,
      std::conditional_t<std::is_same_v<T, Quantized>, QuantizedMatrix, Matrix<T>>>;

 public:
  /// Describes the set in `storage`, which has `table_set_bytes` on `device` and must outlive it.
  template <class Device>
  TableSet(const Device& device, const std::vector<Plain>& all, const std::vector<Feature>& inputs,
           Buffer storage, const PaddingIndices& padding = {})
      : Tables(std::vector<detail::Table>(all.begin(), all.end()), inputs, padding) {
    detail::run_upload_set(device, *this, storage);
  }

  /// The same, with cached or dynamic tables among the tables.
  template <class Device, class Table = AnyTable<T>>
  TableSet(const Device& device, const std::vector<Table>& all, const std::vector<Feature>& inputs,
           Buffer storage, const PaddingIndices& padding = {})
      : Tables(described({all.begin(), all.end()}), inputs, padding) {
    detail::run_upload_set(device, *this, storage);
  }

  /// The output's shape.
  std::int64_t output_rows(const Bags& bags) const {
    return detail::make_lookups(detail::Operation::forward, *this, bags).output_rows();
  }
  std::int64_t output_width() const { return output_columns; }

 private:
  static std::vector<detail::Table> described(const std::vector<AnyTable<T>>& all) {
    return {all.begin(), all.end()};
  }
};

template <class Device, class T>
TableSet(const Device&, const std::vector<Matrix<T>>&, const std::vector<Feature>&, Buffer,
         const PaddingIndices& = {}) -> TableSet<T>;

namespace detail {

template <class T>
CallTraits<T, false, true, true, !std::is_same_v<T, Quantized>> traits_for(const TableSet<T>&);

template <class Set>
using IfSet = std::enable_if_t<std::is_base_of_v<Tables, Set>>;

inline SmallVector<CompressedGrad> without_rows(const std::vector<OutMatrix>& full) {
  SmallVector<CompressedGrad> grads;
  for (const OutMatrix& values : full) grads.push_back({nullptr, values});
  return grads;
}

}  // namespace detail

// In the calls below, `Set` is a `TableSet`.

/// Writes all of `out`. A set with a feature of `Mode::max` takes no weights.
template <class Device, class Set, class AnyBags = Bags, class = detail::IfSet<Set>>
void forward(const Device& device, const Set& tables, const AnyBags& bags, OutMatrix out,
             Sums sums = Sums::wide) {
  detail::run_forward<detail::CompiledFor<Set, AnyBags>>(device, tables, bags, out, sums, nullptr);
}

/// The storage of a set's transpose, on either device.
inline std::size_t transposed_bytes(const detail::Tables& tables, const Bags& bags) {
  return detail::transposed_size(tables, bags);
}

/// The only way to a transpose if a feature has `Mode::max`.
template <class Device, class Set, class AnyBags = Bags, class = detail::IfSet<Set>>
Transposed forward_and_transpose(const Device& device, const Set& tables, const AnyBags& bags,
                                 OutMatrix out, Buffer storage, Sums sums = Sums::wide) {
  return detail::run_forward<detail::CompiledFor<Set, AnyBags>>(device, tables, bags, out, sums,
                                                                storage);
}

/// The result serves only sets with the same shapes and features. Its rows are those of all the
/// tables, one table after another, and `t.table_starts()` says where each table's begin.
template <class Device, class Set, class = detail::IfSet<Set>>
Transposed transpose(const Device& device, const Set& tables, const Bags& bags, Buffer storage) {
  return detail::run_transpose<detail::CompiledFor<Set>>(device, tables, bags, storage);
}

// These three are as in backward.hpp, with one gradient for each table, each of any float type. On
// the GPU the gradients' addresses travel in launches of 400 tables each (50 before CUDA 12.1).

template <class Device, class Set, class G, class = detail::IfSet<Set>>
void backward(const Device& device, const Set& tables, Matrix<G> grad_output, const Transposed& t,
              const std::vector<OutMatrix>& grads) {
  detail::run_backward<detail::CompiledFor<Set>>(device, tables, detail::as_input(grad_output), t,
                                                 detail::without_rows(grads),
                                                 detail::GradForm::full);
}

template <class Device, class Set, class G, class = detail::IfSet<Set>>
void backward_accumulate(const Device& device, const Set& tables, Matrix<G> grad_output,
                         const Transposed& t, const std::vector<OutMatrix>& grads) {
  detail::run_backward<detail::CompiledFor<Set>>(device, tables, detail::as_input(grad_output), t,
                                                 detail::without_rows(grads),
                                                 detail::GradForm::accumulated);
}

template <class Device, class Set, class G, class = detail::IfSet<Set>>
void backward_compressed(const Device& device, const Set& tables, Matrix<G> grad_output,
                         const Transposed& t, const std::vector<CompressedGrad>& grads) {
  detail::run_backward<detail::CompiledFor<Set>>(device, tables, detail::as_input(grad_output), t,
                                                 grads, detail::GradForm::compressed);
}

// The `Cuda::scratch` of these calls. They read only sizes and types.

inline std::size_t forward_scratch_bytes(const detail::Tables& tables, const Bags& bags) {
  return detail::cuda::forward_scratch(tables, bags, false);
}

inline std::size_t forward_and_transpose_scratch_bytes(const detail::Tables& tables,
                                                       const Bags& bags) {
  return detail::cuda::forward_scratch(tables, bags, true);
}

inline std::size_t transpose_scratch_bytes(const detail::Tables& tables, const Bags& bags) {
  return detail::cuda::transpose_scratch(tables, bags);
}

inline std::size_t backward_scratch_bytes(const detail::Tables& tables, InMatrix grad_output,
                                          std::int64_t nnz) {
  return detail::cuda::backward_scratch(tables, grad_output, nnz);
}

}  // namespace cuembed

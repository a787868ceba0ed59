/// Looks rows up in a table and pools them.
///
///     cuembed::Matrix<const float> table{data, rows, width};
///     cuembed::CsrBags bags{indices, nnz, offsets, batch};
///     cuembed::Matrix<float> out{result, batch, width};
///     cuembed::forward(cuembed::Cpu{}, table, bags, cuembed::Mode::mean, out);
///
/// Bad arguments throw `std::invalid_argument` before anything runs. A bad index is
/// `std::out_of_range` and a bad offset or bag id `std::invalid_argument`: the CPU throws them from
/// the call, before it writes; the GPU records them for `CudaErrors` and treats the index as
/// absent or, with `Bags::nan_if_bad`, gives NaN for its bag.
#pragma once

#include "cuembed/detail/cuda/scratch/operations.hpp"
#include "cuembed/detail/ops/declarations.hpp"
#include "cuembed/transpose.hpp"

#if !defined(CUEMBED_PRECOMPILED)
#include "cuembed/detail/ops/forward.hpp"
#endif

namespace cuembed {

/// `table` is a `Matrix<T>`, a `CachedTable<T>`, a `DynamicTable<T>` or a `QuantizedMatrix`,
/// and `device` a `Cpu` or a `Cuda`. Writes all of `out`, which is `bags.output_rows(mode)` x the
/// table's width, of any float type, and overlaps no input. A mean divides by the total of the
/// weights. A bag that is empty, or whose weights add up to zero in a mean, gives zeros. `bags` is
/// any kind of `Bags`; passed as its own type, it spares compiling the kernels of the other kinds.
template <class Device, class Table = QuantizedMatrix, class AnyBags = Bags>
void forward(const Device& device, const Table& table, const AnyBags& bags, Mode mode,
             OutMatrix out, Sums sums = Sums::wide) {
  detail::run_forward<detail::CompiledFor<Table, AnyBags>>(device, detail::Tables(table, mode),
                                                           bags, out, sums, nullptr);
}

/// The training call: `forward` and `transpose` together, and the only way to a transpose for
/// `Mode::max`. `storage` has `transposed_bytes(bags, mode, table.width)` bytes.
template <class Device, class Table, class AnyBags = Bags>
Transposed forward_and_transpose(const Device& device, const Table& table, const AnyBags& bags,
                                 Mode mode, OutMatrix out, Buffer storage, Sums sums = Sums::wide) {
  return detail::run_forward<detail::CompiledFor<Table, AnyBags>>(
      device, detail::Tables(table, mode), bags, out, sums, storage);
}

/// The `Cuda::scratch` that `forward` needs; often 0. Reads only sizes and types, and needs no GPU.
inline std::size_t forward_scratch_bytes(const detail::Table& table, const Bags& bags, Mode mode) {
  return detail::cuda::forward_scratch(detail::Tables(table, mode), bags, false);
}

inline std::size_t forward_and_transpose_scratch_bytes(const detail::Table& table, const Bags& bags,
                                                       Mode mode) {
  return detail::cuda::forward_scratch(detail::Tables(table, mode), bags, true);
}

}  // namespace cuembed

/// Sorts a batch's entries by table row, which is the order that `backward` needs.
/// Errors are as in forward.hpp.
#pragma once

#include "cuembed/detail/cuda/scratch/operations.hpp"
#include "cuembed/detail/ops/declarations.hpp"

#if !defined(CUEMBED_PRECOMPILED)
#include "cuembed/detail/ops/transpose.hpp"
#endif

namespace cuembed {

namespace detail {

inline std::size_t transposed_size(const Tables& tables, const Bags& bags) {
  const TableLookups lookups = make_lookups(Operation::transpose, tables, bags);
  Arena arena;
  lay_out_transposed(arena, lookups.all, transpose_shape(tables, lookups.output_rows()));
  return arena.bytes_needed();
}

}  // namespace detail

/// The storage of a transpose, on either device. Only `Mode::max` needs the table's `width`.
inline std::size_t transposed_bytes(const Bags& bags, Mode mode, std::int64_t width = 0) {
  detail::require(mode != Mode::max || (width >= 1 && width <= 1 << 30),
                  detail::Operation::transpose, "mode max needs the table's width, got ", width);
  return detail::transposed_size(detail::Tables::of_shape(0, width, mode), bags);
}

/// The result lives in `storage`, which has `transposed_bytes(bags, mode)` bytes on `device`.
/// `num_rows` is below 2^32 - 1. For `Mode::max`, call `forward_and_transpose`.
template <class Device>
Transposed transpose(const Device& device, const Bags& bags, std::int64_t num_rows, Mode mode,
                     Buffer storage) {
  return detail::run_transpose<detail::CompiledFor<InMatrix>>(
      device, detail::Tables::of_shape(num_rows, 1, mode), bags, storage);
}

/// The `Cuda::scratch` that `transpose` needs. It does not depend on the table's rows.
inline std::size_t transpose_scratch_bytes(const Bags& bags, Mode mode) {
  return detail::cuda::transpose_scratch(detail::Tables::of_shape(0, 1, mode), bags);
}

/// Lists the `t.summary()->entries` entries, sorted by row and stable in the input order. `weights`
/// is optional, and gets what backward multiplies by: for a mean, the weight over the bag's total.
/// Needs no scratch.
template <class Device>
void to_coo(const Device& device, const Transposed& t, OutIntegers rows, OutIntegers bag_ids,
            OutFloats weights = nullptr) {
  detail::run_to_coo(device, t, rows, bag_ids, weights);
}

}  // namespace cuembed

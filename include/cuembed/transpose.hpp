/// Sorts a batch's entries by table row, which is the order that `backward` needs.
/// Errors are as in forward.hpp.
#pragma once

#include "cuembed/detail/cuda/scratch/scratch.hpp"
#include "cuembed/detail/ops/declarations.hpp"

#if !defined(CUEMBED_PRECOMPILED)
#include "cuembed/detail/ops/transpose.hpp"
#endif

namespace cuembed {

/// The storage of a transpose, on either device. Only `Mode::max` needs the table's `width`.
inline std::size_t transposed_bytes(const Bags& bags, Mode mode, std::int64_t width = 0) {
  constexpr auto operation = detail::Operation::transpose;
  detail::require(mode != Mode::max || (width >= 1 && width <= 1 << 30), operation,
                  "mode max needs the table's width, got ", width);
  detail::Arena arena;
  const detail::Lookups lookups = detail::make_lookups(operation, bags, mode, 0);
  detail::lay_out_transposed(arena, lookups, detail::transpose_shape(lookups, mode, width));
  return arena.bytes_needed();
}

/// The result lives in `storage`, which has `transposed_bytes(bags, mode)` bytes on `device`.
/// `num_rows` is below 2^32 - 1. For `Mode::max`, call `forward_and_transpose`.
template <class Device>
Transposed transpose(const Device& device, const Bags& bags, std::int64_t num_rows, Mode mode,
                     Buffer storage) {
  return detail::run_transpose(device, bags, num_rows, mode, storage);
}

/// The `Cuda::scratch` that `transpose` needs. It does not depend on the table's rows.
inline std::size_t transpose_scratch_bytes(const Bags& bags, Mode mode) {
  return detail::cuda::transpose_scratch(bags, mode);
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

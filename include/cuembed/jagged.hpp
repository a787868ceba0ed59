/// Between jagged sequences, whose rows lie end to end, and the same padded to one length.
///
///     cuembed::Dense<const float> dense{data, batch, length, width};
///     cuembed::Matrix<float> values{result, total, width};
///     cuembed::dense_to_jagged(cuembed::Cpu{}, dense, offsets, values);
///
/// Sequence b is the rows of `values` from `offsets[b]` up to, but not including, `offsets[b + 1]`.
/// There are `batch + 1` offsets, from 0 to `values.rows`, never falling. `values` and `dense` have
/// one type and width, and do not overlap. Each conversion is the other's gradient, with a pad of
/// 0 and the same `Window`, which says which end of a sequence is cut and which is padded.
///
/// None of these calls needs scratch. Errors are as in forward.hpp.
#pragma once

#include "cuembed/detail/base/dense.hpp"
#include "cuembed/detail/ops/declarations.hpp"

#if !defined(CUEMBED_PRECOMPILED)
#include "cuembed/detail/ops/jagged.hpp"
#endif

namespace cuembed {

/// Writes all of `values`; the rows that `dense` is too short for are zeros. Each row's
/// sequence is searched for in the offsets, unless `ids` has them from `bag_ids`. On the GPU a row
/// whose id disagrees with the offsets is zeros.
template <class Device>
void dense_to_jagged(const Device& device, const InDense& dense, InIntegers offsets,
                     OutMatrix values, InIntegers ids = nullptr, Window window = {}) {
  detail::run_dense_to_jagged(device, dense, offsets, values, ids, window);
}

/// The same for integers of 16, 32 or 64 bits.
template <class Device, class In, class Out, class = detail::SameInteger<In, Out>>
void dense_to_jagged(const Device& device, const Dense<In>& dense, InIntegers offsets,
                     Matrix<Out> values, InIntegers ids = nullptr, Window window = {}) {
  detail::run_dense_to_jagged(device, detail::carried(dense), offsets, detail::carried(values), ids,
                              window);
}

/// Writes all of `dense`. A short sequence is filled up with `pad`, and a long one is cut.
template <class Device>
void jagged_to_dense(const Device& device, InMatrix values, InIntegers offsets,
                     const OutDense& dense, double pad = 0, Window window = {}) {
  detail::run_jagged_to_dense(device, values, offsets, dense, detail::repeated(pad, values.dtype),
                              window);
}

/// The same for integers of 16, 32 or 64 bits, such as ids.
template <class Device, class In, class Out>
void jagged_to_dense(const Device& device, Matrix<In> values, InIntegers offsets,
                     const Dense<Out>& dense, detail::SameInteger<In, Out> pad = 0,
                     Window window = {}) {
  detail::run_jagged_to_dense(device, detail::carried(values), offsets, detail::carried(dense),
                              detail::repeated_integer(pad), window);
}

/// Writes the sequence of each of the `total` rows to `ids`: offsets 0 2 2 3 give 0 0 2.
template <class Device>
void bag_ids(const Device& device, InIntegers offsets, std::int64_t batch, OutIntegers ids,
             std::int64_t total) {
  detail::run_bag_ids(device, offsets, batch, ids, total);
}

}  // namespace cuembed

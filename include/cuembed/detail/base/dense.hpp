// A batch of sequences, padded to one length.
#pragma once

#include <cstdint>

#include "cuembed/detail/base/views.hpp"

namespace cuembed {

/// `batch` x `length` x `width`, with contiguous rows. `stride` counts the elements from one row of
/// a sequence to the next, and `batch_stride` those from one sequence to the next.
template <class T>
struct Dense {
  T* data = nullptr;
  std::int64_t batch = 0;
  std::int64_t length = 0;
  std::int64_t width = 0;
  std::int64_t stride = width;
  std::int64_t batch_stride = length * stride;
};

namespace detail {

template <class Void>
struct UntypedDense {
  /// The first sequence.
  UntypedMatrix<Void> first;
  std::int64_t batch = 0;
  std::int64_t batch_stride = 0;

  UntypedDense(UntypedMatrix<Void> first_sequence, std::int64_t sequences, std::int64_t step)
      : first(first_sequence), batch(sequences), batch_stride(step) {}
  template <class T>
  UntypedDense(Dense<T> dense)
      : UntypedDense(Matrix<T>{dense.data, dense.length, dense.width, dense.stride}, dense.batch,
                     dense.batch_stride) {}
  template <class Other>
  UntypedDense(const UntypedDense<Other>& dense)
      : UntypedDense(dense.first, dense.batch, dense.batch_stride) {}

  CUEMBED_HD LikeVoid<Void, char>* row(std::int64_t sequence, std::int64_t step) const {
    return static_cast<LikeVoid<Void, char>*>(first.data) +
           (sequence * batch_stride + step * first.stride) * size_of(first.dtype);
  }
};

}  // namespace detail

/// Any `Dense<T>` converts to these, or use `{first sequence as a matrix, batch, batch_stride}`.
using InDense = detail::UntypedDense<const void>;
using OutDense = detail::UntypedDense<void>;

}  // namespace cuembed

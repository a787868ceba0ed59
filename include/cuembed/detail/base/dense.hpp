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

/// Which rows are kept of a sequence that is longer than the dense length.
enum class Keep : std::uint8_t { first, last };

/// Where the padding of a shorter sequence lies.
enum class PaddingSide : std::uint8_t { right, left };

/// How a sequence lies in its dense row. With `{Keep::last, PaddingSide::left}`, its newest entry
/// is always at the end.
struct Window {
  Keep keep = Keep::first;
  PaddingSide padding_side = PaddingSide::right;
};

namespace detail {

/// Eight bytes of `value`s.
inline std::uint64_t repeated(double value, DType dtype) {
  return with_dtype(dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    return bit_cast<std::uint64_t>(vec<T, 8 / sizeof(T)>::filled(cast<T>(value)));
  });
}

template <class T>
std::uint64_t repeated_integer(T value) {
  constexpr std::uint64_t ones = UINT64_MAX >> (64 - 8 * sizeof(T));
  return (static_cast<std::uint64_t>(value) & ones) * (UINT64_MAX / ones);
}

/// The row copy moves bits, so integers go through it as the floats of their size.
constexpr DType carrier_type(std::size_t bytes) {
  if (bytes == 2) return DType::float16;
  return bytes == 4 ? DType::float32 : DType::float64;
}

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

template <class T>
using VoidLike = std::conditional_t<std::is_const_v<T>, const void, void>;

template <class T>
UntypedMatrix<VoidLike<T>> carried(Matrix<T> m) {
  static_assert(sizeof(T) >= 2 && sizeof(T) <= 8, "jagged integers have 16, 32 or 64 bits");
  return {m.data, carrier_type(sizeof(T)), m.rows, m.width, m.stride};
}

template <class T>
UntypedDense<VoidLike<T>> carried(const Dense<T>& dense) {
  return {carried(Matrix<T>{dense.data, dense.length, dense.width, dense.stride}), dense.batch,
          dense.batch_stride};
}

/// The type of an integer output, if the input has it too.
template <class Input, class Output>
using SameInteger =
    std::enable_if_t<std::is_integral_v<Output> && std::is_same_v<const Input, const Output>,
                     Output>;

}  // namespace detail

/// Any `Dense<T>` converts to these, or use `{first sequence as a matrix, batch, batch_stride}`.
using InDense = detail::UntypedDense<const void>;
using OutDense = detail::UntypedDense<void>;

}  // namespace cuembed

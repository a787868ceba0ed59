// Views of the caller's memory. None of them owns anything.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cuembed/detail/base/dtype.hpp"

namespace cuembed {

/// Raw bytes, at any alignment.
struct Buffer {
  void* data = nullptr;
  std::size_t bytes = 0;
};

/// A row-major matrix. `stride` counts the elements from one row to the next.
template <class T>
struct Matrix {
  T* data = nullptr;
  std::int64_t rows = 0;
  std::int64_t width = 0;
  std::int64_t stride = width;

  CUEMBED_HD T* row(std::int64_t index) const { return data + index * stride; }
};

namespace detail {

template <class Void, class T>
using LikeVoid = std::conditional_t<std::is_const_v<Void>, const T, T>;

template <class Void>
struct UntypedMatrix {
  Void* data = nullptr;
  DType dtype = DType::float32;
  std::int64_t rows = 0;
  std::int64_t width = 0;
  std::int64_t stride = 0;

  UntypedMatrix() = default;
  CUEMBED_HD UntypedMatrix(Void* first, DType type, std::int64_t row_count, std::int64_t row_width,
                           std::int64_t row_stride)
      : data(first), dtype(type), rows(row_count), width(row_width), stride(row_stride) {}
  template <class T>
  UntypedMatrix(Matrix<T> m) : UntypedMatrix(m.data, dtype_of<T>(), m.rows, m.width, m.stride) {}
  template <class Other>
  CUEMBED_HD UntypedMatrix(UntypedMatrix<Other> m)
      : UntypedMatrix(m.data, m.dtype, m.rows, m.width, m.stride) {}

  template <class T>
  CUEMBED_HD Matrix<LikeVoid<Void, T>> as() const {
    return {static_cast<LikeVoid<Void, T>*>(data), rows, width, stride};
  }

  CUEMBED_HD UntypedMatrix block(std::int64_t row, std::int64_t column, std::int64_t row_count,
                                 std::int64_t block_width) const {
    if (data == nullptr) return {data, dtype, row_count, block_width, stride};
    return {static_cast<LikeVoid<Void, char>*>(data) + (row * stride + column) * size_of(dtype),
            dtype, row_count, block_width, stride};
  }
};

template <class Void>
struct UntypedFloats {
  Void* data = nullptr;
  DType dtype = DType::float32;

  UntypedFloats() = default;
  UntypedFloats(std::nullptr_t) {}
  CUEMBED_HD UntypedFloats(Void* first, DType type) : data(first), dtype(type) {}
  template <class T>
  UntypedFloats(T* first) : data(first), dtype(dtype_of<T>()) {}

  CUEMBED_HD explicit operator bool() const { return data != nullptr; }

  template <class As>
  CUEMBED_HD As get(std::int64_t i) const {
    return with_dtype(dtype, [&](auto type) {
      return cast<As>(static_cast<const typename decltype(type)::type*>(data)[i]);
    });
  }

  template <class From>
  CUEMBED_HD void set(std::int64_t i, From value) const {
    with_dtype(dtype, [&](auto type) {
      using T = typename decltype(type)::type;
      static_cast<T*>(data)[i] = cast<T>(value);
    });
  }
};

template <class Void>
struct UntypedIntegers {
  Void* data = nullptr;
  bool is_64_bit = false;

  UntypedIntegers() = default;
  CUEMBED_HD UntypedIntegers(std::nullptr_t) {}
  template <class Other, class = std::enable_if_t<std::is_convertible_v<Other*, Void*>>>
  UntypedIntegers(UntypedIntegers<Other> other) : data(other.data), is_64_bit(other.is_64_bit) {}
  template <class T>
  UntypedIntegers(T* first) : data(first), is_64_bit(sizeof(T) == 8) {
    static_assert(std::is_integral_v<T> && std::is_signed_v<T> && sizeof(T) >= 4,
                  "indices, offsets and bag ids are int32 or int64");
  }

  CUEMBED_HD explicit operator bool() const { return data != nullptr; }

  CUEMBED_HD UntypedIntegers from(std::int64_t i) const {
    UntypedIntegers rest = *this;
    rest.data = static_cast<LikeVoid<Void, char>*>(data) + i * (is_64_bit ? 8 : 4);
    return rest;
  }

  CUEMBED_HD std::int64_t operator[](std::int64_t i) const {
    return is_64_bit ? static_cast<const std::int64_t*>(data)[i]
                     : static_cast<const std::int32_t*>(data)[i];
  }

  CUEMBED_HD void set(std::int64_t i, std::int64_t value) const {
    if (is_64_bit) {
      static_cast<std::int64_t*>(data)[i] = value;
    } else {
      static_cast<std::int32_t*>(data)[i] = static_cast<std::int32_t>(value);
    }
  }
};

/// For descriptions that calls which read and calls which write share. Only a call that was given
/// the matrix as writable writes to it.
inline UntypedMatrix<void> as_writable(UntypedMatrix<const void> m) {
  return {const_cast<void*>(m.data), m.dtype, m.rows, m.width, m.stride};
}

/// A caller's matrix, read-only and in our own element type.
template <class T>
Matrix<const Element<T>> as_input(Matrix<T> m) {
  return UntypedMatrix<const void>(m).template as<Element<T>>();
}

}  // namespace detail

/// Any `Matrix<T>` converts to these, or use `{data, dtype, rows, width, stride}`.
using InMatrix = detail::UntypedMatrix<const void>;
using OutMatrix = detail::UntypedMatrix<void>;

/// A pointer to any of the float types converts to these, or use `{data, dtype}`.
using InFloats = detail::UntypedFloats<const void>;
using OutFloats = detail::UntypedFloats<void>;

/// A pointer to int32 or int64 converts to these.
using InIntegers = detail::UntypedIntegers<const void>;
using OutIntegers = detail::UntypedIntegers<void>;

}  // namespace cuembed

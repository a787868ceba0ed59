// Element types as run-time values.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuembed/vec.hpp"

// CUDA's names, declared here so that no CUDA header is needed.
struct __half;         // NOLINT(bugprone-reserved-identifier)
struct __nv_bfloat16;  // NOLINT(bugprone-reserved-identifier)

namespace cuembed {

enum class DType : std::uint8_t { float32, float16, bfloat16, float64 };

namespace detail {

template <class T>
struct Type {
  using type = T;
};

template <class T>
struct ElementOf : Type<T> {};
template <class T>
struct ElementOf<const T> : ElementOf<T> {};
template <>
struct ElementOf<__half> : Type<float16> {};
template <>
struct ElementOf<__nv_bfloat16> : Type<bfloat16> {};

/// Our own type for a caller's element type.
template <class T>
using Element = typename ElementOf<T>::type;

template <class T>
CUEMBED_HD constexpr DType dtype_of() {
  using E = Element<T>;
  static_assert(is_16_bit_float<E> || std::is_same_v<E, float> || std::is_same_v<E, double>,
                "cuembed works on float, double, float16 (__half) and bfloat16 (__nv_bfloat16)");
  if (std::is_same_v<E, float16>) return DType::float16;
  if (std::is_same_v<E, bfloat16>) return DType::bfloat16;
  return std::is_same_v<E, float> ? DType::float32 : DType::float64;
}

CUEMBED_HD constexpr int size_of(DType dtype) {
  if (dtype == DType::float32) return 4;
  return dtype == DType::float64 ? 8 : 2;
}

/// The narrowest type that holds the numbers of both.
constexpr DType common_type(DType a, DType b) {
  if (a == b) return a;
  return a == DType::float64 || b == DType::float64 ? DType::float64 : DType::float32;
}

/// Calls `f(Type<T>{})` with the element type that `dtype` names.
CUEMBED_CALLS_EITHER_SIDE
template <class F>
CUEMBED_HD auto with_dtype(DType dtype, const F& f) {
  if (dtype == DType::float32) return f(Type<float>{});
  if (dtype == DType::float16) return f(Type<float16>{});
  if (dtype == DType::bfloat16) return f(Type<bfloat16>{});
  return f(Type<double>{});
}

}  // namespace detail
}  // namespace cuembed

// To and from the vector types of CUDA and HIP: `float4`, `int2`, `__half2` and the rest. None of
// their headers is included; the program that names such a type has it already.
#pragma once

#include "cuembed/detail/vec/vec.hpp"

// NOLINTBEGIN(bugprone-reserved-identifier)
struct __half2;
struct __nv_bfloat162;
struct __nv_fp8x2_e4m3;
struct __nv_fp8x2_e5m2;
struct __nv_fp8x4_e4m3;
struct __nv_fp8x4_e5m2;
// NOLINTEND(bugprone-reserved-identifier)

namespace cuembed {
namespace detail {

/// `float4` and its kind are a row of members of one type, the first of them `x`.
template <class Native>
struct VecOf {
  using Element = decltype(Native::x);
  static_assert(is_element<Element>, "this is not one of CUDA's vector types");
  using type = vec<Element, sizeof(Native) / sizeof(Element)>;
};

template <>
struct VecOf<__half2> : Is<vec<float16, 2>> {};
template <>
struct VecOf<__nv_bfloat162> : Is<vec<bfloat16, 2>> {};
template <>
struct VecOf<__nv_fp8x2_e4m3> : Is<vec<float8_e4m3, 2>> {};
template <>
struct VecOf<__nv_fp8x2_e5m2> : Is<vec<float8_e5m2, 2>> {};
template <>
struct VecOf<__nv_fp8x4_e4m3> : Is<vec<float8_e4m3, 4>> {};
template <>
struct VecOf<__nv_fp8x4_e5m2> : Is<vec<float8_e5m2, 4>> {};

}  // namespace detail

/// A `float4` as a `vec<float, 4>`, a `__half2` as a `vec<float16, 2>`, and so on.
template <class Native>
CUEMBED_HD typename detail::VecOf<Native>::type to_vec(const Native& native) {
  return detail::bit_cast<typename detail::VecOf<Native>::type>(native);
}

/// The other way, as in `from_vec<float4>(v)`. It takes only that type's own vector.
template <class Native>
CUEMBED_HD Native from_vec(const typename detail::VecOf<Native>::type& v) {
  return detail::bit_cast<Native>(v);
}

}  // namespace cuembed

// Whole-vector loads and stores. On the GPU an address must be aligned as `vec<T, N>` is; on the
// host the alignment of T is enough.
#pragma once

#include <cstring>
#include <type_traits>

#include "cuembed/vec/vec.hpp"

namespace cuembed {
namespace detail {

#if defined(__CUDACC__)
// The built-in types through which nvcc moves a vector in the fewest instructions.
template <class V>
using Word = std::conditional_t<
    alignof(V) == 16, uint4,
    std::conditional_t<
        alignof(V) == 8, uint2,
        std::conditional_t<alignof(V) == 4, unsigned,
                           std::conditional_t<alignof(V) == 2, unsigned short, unsigned char>>>>;

template <class V>
inline constexpr int word_count = sizeof(V) / alignof(V);
#endif

/// A memcpy of known size, for the host. GCC sends a real one of 32 bytes through the stack in two
/// halves, and reading those as one vector stalls; an assignment stays in a register.
template <std::size_t Size>
inline void copy_bytes(void* to, const void* from) {
#if defined(__GNUC__)
  struct __attribute__((may_alias)) Bytes {
    unsigned char bytes[Size];
  };
  *static_cast<Bytes*>(to) = *static_cast<const Bytes*>(from);
#else
  memcpy(to, from, Size);
#endif
}

/// Reads global memory that the running kernel does not write; gives zeros unless `wanted`.
template <int N, class T>
CUEMBED_HD vec<T, N> load_input(const T* address, bool wanted = true) {
  using V = vec<T, N>;
#if defined(__CUDA_ARCH__)
  vec<Word<V>, word_count<V>> words{};
  CUEMBED_UNROLL
  for (int i = 0; i < word_count<V>; ++i) {
    if (wanted) words[i] = __ldg(reinterpret_cast<const Word<V>*>(address) + i);
  }
  return bit_cast<V>(words);
#else
  V result{};
  if (wanted) copy_bytes<sizeof(V)>(&result, address);
  return result;
#endif
}

/// Writes a result to global memory, asking the cache to keep inputs in preference to it.
template <class T, int N>
CUEMBED_HD void store_output(T* address, const vec<T, N>& v) {
  using V = vec<T, N>;
#if defined(__CUDA_ARCH__)
  const auto words = bit_cast<vec<Word<V>, word_count<V>>>(v);
  CUEMBED_UNROLL
  for (int i = 0; i < word_count<V>; ++i) __stcs(reinterpret_cast<Word<V>*>(address) + i, words[i]);
#else
  copy_bytes<sizeof(V)>(address, &v);
#endif
}

}  // namespace detail

template <int N, class T>
CUEMBED_HD vec<T, N> load(const T* address) {
#if defined(__CUDA_ARCH__)
  return *reinterpret_cast<const vec<T, N>*>(address);
#else
  return detail::load_input<N>(address);
#endif
}

template <class T, int N>
CUEMBED_HD void store(T* address, const vec<T, N>& v) {
#if defined(__CUDA_ARCH__)
  *reinterpret_cast<vec<T, N>*>(address) = v;
#else
  detail::store_output(address, v);
#endif
}

}  // namespace cuembed

// Whole-vector loads and stores. On the GPU an address must be aligned as `vec<T, N>` is; on the
// host the alignment of T is enough.
#pragma once

#include "cuembed/detail/vec/vec.hpp"

namespace cuembed {
namespace detail {

#if defined(__CUDACC__)
// The built-in types through which nvcc moves a vector in the fewest instructions.
template <class V>
using Word = Conditional<
    alignof(V) == 16, uint4,
    Conditional<alignof(V) == 8, uint2,
                Conditional<alignof(V) == 4, unsigned,
                            Conditional<alignof(V) == 2, unsigned short, unsigned char>>>>;

template <class V>
inline constexpr int word_count = sizeof(V) / alignof(V);
#endif

/// nvcc would take a vector of bytes apart as it moves it, only to join them again.
template <class V>
using MovedAs =
    Conditional<CUEMBED_SM != 0 && sizeof(typename V::value_type) == 1 && sizeof(V) % 4 == 0,
                vec<unsigned, (sizeof(V) + 3) / 4>, V>;

#if !defined(__CUDACC_RTC__)
/// A memcpy of known size, for the host. GCC sends a real one of 32 bytes through the stack in two
/// halves, and reading those as one vector stalls; an assignment stays in a register.
template <int Size>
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
#endif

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
#elif CUEMBED_ON_GPU
  return wanted ? *reinterpret_cast<const V*>(address) : V{};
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
#elif CUEMBED_ON_GPU
  *reinterpret_cast<V*>(address) = v;
#else
  copy_bytes<sizeof(V)>(address, &v);
#endif
}

}  // namespace detail

/// N numbers from `address`. CUDA's scalars arrive as ours, a `__half` as a `float16`.
template <int N, class T>
CUEMBED_HD vec<detail::OwnFormat<T>, N> load(const T* address) {
#if CUEMBED_ON_GPU
  using V = vec<detail::OwnFormat<T>, N>;
  if constexpr (detail::is_same<detail::MovedAs<V>, V>) {
    return *reinterpret_cast<const V*>(address);
  } else {
    const auto words = *reinterpret_cast<const detail::MovedAs<V>*>(address);
    return detail::bit_cast<V>(words);
  }
#else
  return detail::load_input<N>(reinterpret_cast<const detail::OwnFormat<T>*>(address));
#endif
}

template <class T, int N>
CUEMBED_HD void store(T* address, const vec<detail::OwnFormat<T>, N>& v) {
  static_assert(!detail::is_same<T, const T>, "store needs a pointer that is not const");
#if CUEMBED_ON_GPU
  using V = vec<detail::OwnFormat<T>, N>;
  if constexpr (detail::is_same<detail::MovedAs<V>, V>) {
    *reinterpret_cast<V*>(address) = v;
  } else {
    *reinterpret_cast<detail::MovedAs<V>*>(address) = detail::bit_cast<detail::MovedAs<V>>(v);
  }
#else
  detail::store_output(reinterpret_cast<detail::OwnFormat<T>*>(address), v);
#endif
}

}  // namespace cuembed

// Loads and stores beyond memory.hpp's: at a stated alignment, partial, by index, and converting.
#pragma once

#include "cuembed/detail/vec/essentials.hpp"

namespace cuembed {
namespace detail {

/// The elements of the widest access that an alignment allows, when `left` remain.
template <class T>
CUEMBED_HD constexpr int piece_length(int alignment, int left) {
  int length = static_cast<int>(widest_access(alignment) / sizeof(T));
  while (length > left) length /= 2;
  return length;
}

template <class T, int Alignment>
inline constexpr bool is_alignment_for =
    Alignment >= static_cast<int>(sizeof(T)) && (Alignment & (Alignment - 1)) == 0;

// The pieces never grow, so each starts at a multiple of its size.
template <int Alignment, int First, class T, int N>
CUEMBED_HD void load_pieces(const T* address, vec<OwnFormat<T>, N>& v) {
  constexpr int length = piece_length<T>(Alignment, N - First);
  const auto piece = cuembed::load<length>(address + First);
  CUEMBED_UNROLL
  for (int i = 0; i < length; ++i) v[First + i] = piece[i];
  if constexpr (First + length < N) load_pieces<Alignment, First + length>(address, v);
}

template <int Alignment, int First, class T, int N>
CUEMBED_HD void store_pieces(T* address, const vec<OwnFormat<T>, N>& v) {
  constexpr int length = piece_length<T>(Alignment, N - First);
  vec<OwnFormat<T>, length> piece;
  CUEMBED_UNROLL
  for (int i = 0; i < length; ++i) piece[i] = v[First + i];
  cuembed::store(address + First, piece);
  if constexpr (First + length < N) store_pieces<Alignment, First + length>(address, v);
}

}  // namespace detail

/// `load` from an address that is a multiple of `Alignment` bytes, which may be less or more than
/// the vector's own.
template <int N, int Alignment, class T>
CUEMBED_HD vec<detail::OwnFormat<T>, N> load(const T* address) {
  static_assert(detail::is_alignment_for<T, Alignment>,
                "an alignment is a power of two, in bytes, and at least an element's size");
  vec<detail::OwnFormat<T>, N> result;
  detail::load_pieces<Alignment, 0>(address, result);
  return result;
}

template <int Alignment, class T, int N>
CUEMBED_HD void store(T* address, const vec<detail::OwnFormat<T>, N>& v) {
  static_assert(detail::is_alignment_for<T, Alignment>,
                "an alignment is a power of two, in bytes, and at least an element's size");
  detail::store_pieces<Alignment, 0>(address, v);
}

/// `base[indices[i]]` where `wanted[i]`, and zero elsewhere.
template <class T, class Index, int N>
CUEMBED_HD vec<detail::OwnFormat<T>, N> gather(
    const T* base, const vec<Index, N>& indices,
    const vec<bool, N>& wanted = vec<bool, N>::filled(true)) {
  vec<detail::OwnFormat<T>, N> result{};
  CUEMBED_UNROLL
  for (int i = 0; i < N; ++i) {
    if (wanted[i]) result[i] = load<1>(base + indices[i])[0];
  }
  return result;
}

/// `base[indices[i]] = v[i]` where `wanted[i]`, first to last.
template <class T, class Index, int N>
CUEMBED_HD void scatter(T* base, const vec<Index, N>& indices,
                        const vec<detail::OwnFormat<T>, N>& v,
                        const vec<bool, N>& wanted = vec<bool, N>::filled(true)) {
  CUEMBED_UNROLL
  for (int i = 0; i < N; ++i) {
    if (wanted[i]) store(base + indices[i], vec<detail::OwnFormat<T>, 1>{{v[i]}});
  }
}

/// For an array's end: `load` if `count` is at least N, and else that many elements, then zeros.
template <int N, class T>
CUEMBED_HD vec<detail::OwnFormat<T>, N> load_first(const T* address, long long count) {
  if (count >= N) return load<N>(address);
  vec<detail::OwnFormat<T>, N> result{};
  CUEMBED_UNROLL
  for (int i = 0; i < N - 1; ++i) {
    if (i < count) result[i] = load<1>(address + i)[0];
  }
  return result;
}

template <class T, int N>
CUEMBED_HD void store_first(T* address, const vec<detail::OwnFormat<T>, N>& v, long long count) {
  if (count >= N) return store(address, v);
  CUEMBED_UNROLL
  for (int i = 0; i < N - 1; ++i) {
    if (i < count) store(address + i, vec<detail::OwnFormat<T>, 1>{{v[i]}});
  }
}

/// An array of `Stored`, which may be const, read and written as vectors of N `T`s. `data` is
/// aligned as `vec<Stored, N>` is. A kernel may take one where its caller passes a pointer.
template <class T, int N, class Stored = T>
struct vec_ptr {
  Stored* data;

  /// Vector number i, which starts at element `i * N`.
  CUEMBED_HD auto read(long long i) const {
    return cast<detail::OwnFormat<T>>(load<N>(data + i * N));
  }

  template <class U>
  CUEMBED_HD void write(long long i, const vec<U, N>& v) const {
    store(data + i * N, cast<detail::OwnFormat<Stored>>(v));
  }
};

}  // namespace cuembed

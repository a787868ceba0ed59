// What the jobs that work on whole rows share.
//
// A back end calls `run<Math>(row, team)` with each member of a team of threads, and reports the
// fault that it returns. A team has `size()` members, takes `block` columns at a time, and can
// `join` its members' values.
#pragma once

#include <cstring>
#include <type_traits>

#include "cuembed/detail/base/lookups.hpp"

namespace cuembed::detail {

/// Calls `f(column, columns)` for this member's share. Each call starts at an even column, so no
/// two members share a byte of codes or a pair of random numbers.
CUEMBED_CALLS_EITHER_SIDE
template <class Team, class F>
CUEMBED_HD void for_own_columns(const Team& team, int width, const F& f) {
  int column = team.member() * Team::block;
  for (; column + Team::block <= width; column += team.size() * Team::block) {
    f(column, std::integral_constant<int, Team::block>{});
  }
  if constexpr (Team::block > 2) {
    for (; column + 2 <= width; column += 2) f(column, std::integral_constant<int, 2>{});
  }
  if (column < width) f(column, std::integral_constant<int, 1>{});
}

// On the GPU these two functions need only the alignment of T, and on the CPU none.

template <int N, class T>
CUEMBED_HD vec<T, N> load_elements(const T* address) {
#if defined(__CUDA_ARCH__)
  vec<T, N> values;
  CUEMBED_UNROLL
  for (int i = 0; i < N; ++i) values[i] = address[i];
  return values;
#else
  return load<N>(address);
#endif
}

template <class T, int N>
CUEMBED_HD void store_elements(T* address, const vec<T, N>& values) {
#if defined(__CUDA_ARCH__)
  // A memcpy would store single bytes.
  CUEMBED_UNROLL
  for (int i = 0; i < N; ++i) address[i] = values[i];
#else
  memcpy(address, &values, sizeof(values));
#endif
}

}  // namespace cuembed::detail

// Runs one operation over its operands: packed where there is an instruction, else through `Wide`.
#pragma once

#include "cuembed/detail/vec/packed.hpp"
#include "cuembed/detail/vec/promotion.hpp"

namespace cuembed::detail::elementwise {

/// The first M elements, and zeros after the last.
template <int M, class T, int N>
CUEMBED_HD vec<T, M> resized(const vec<T, N>& v) {
  vec<T, M> result{};
  CUEMBED_UNROLL
  for (int i = 0; i < (M < N ? M : N); ++i) result[i] = v[i];
  return result;
}

template <class Operation, class T, int N, class... Same>
CUEMBED_HD vec<T, 2 * N> on_pairs(Operation operation, const vec<Paired<T>, N>& first,
                                  const Same&... rest) {
  vec<Paired<T>, N> result;
  CUEMBED_UNROLL
  for (int i = 0; i < N; ++i) result[i] = on_pair(operation, first[i], rest[i]...);
  return bit_cast<vec<T, 2 * N>>(result);
}

/// A vector of T, or of bool for an operation that gives one.
template <class Operation, class T, int N, class... Same>
CUEMBED_HD auto compute(Operation operation, const vec<T, N>& first, const vec<Same, N>&... rest) {
  constexpr bool is_test = is_same<decltype(operation(Wide<T>{}, Wide<Same>{}...)), bool>;
  using Result = Conditional<is_test, bool, T>;
  if constexpr (!has_instruction<void, Operation, T, Same...>) {
    return cast<Result>(cast<Wide<T>>(first).map(operation, cast<Wide<T>>(rest)...));
  } else if constexpr (N % 2 != 0) {
    return resized<N>(compute(operation, resized<N + 1>(first), resized<N + 1>(rest)...));
  } else if constexpr (is_test) {
    const vec<T, N> masks = on_pairs(operation, pairs_of(first), pairs_of(rest)...);
    return cast<bool>(bit_cast<vec<unsigned short, N>>(masks));
  } else {
    return on_pairs(operation, pairs_of(first), pairs_of(rest)...);
  }
}

template <class T, class Operation, class... A>
CUEMBED_HD auto run_as(Operation operation, const A&... operands) {
  return Shape<A...>::of(compute(operation, spread<T, Shape<A...>::length>(operands)...));
}

template <class Operation, class... A>
CUEMBED_HD auto run(Operation operation, const A&... operands) {
  return run_as<Common<A...>>(operation, operands...);
}

/// For the functions of real numbers, which take integers as floats.
template <class... A>
using CommonReal = Conditional<is_any_float<Common<A...>>, Common<A...>, float>;

template <class Operation, class... A>
CUEMBED_HD auto run_real(Operation operation, const A&... operands) {
  return run_as<CommonReal<A...>>(operation, operands...);
}

}  // namespace cuembed::detail::elementwise

// The members of a group index select or add.
#pragma once

#include <vector>

#include "cuembed/detail/engine/row_jobs.hpp"

namespace cuembed {

/// Row i of `out` becomes row `indices[i]` of `input`. There are `out.rows` indices.
struct IndexSelect {
  InMatrix input;
  InIntegers indices;
  OutMatrix out;
};

/// Row i of `values` is added to row `indices[i]` of `target`. There are `values.rows` indices.
template <class T>
struct IndexAdd {
  OutMatrix target;
  InIntegers indices;
  Matrix<T> values;
};

namespace detail {

/// A caller's group in our own element type.
template <class T>
std::vector<IndexAdd<const Element<T>>> as_input(const std::vector<IndexAdd<T>>& group) {
  std::vector<IndexAdd<const Element<T>>> own;
  own.reserve(group.size());
  for (const auto& member : group)
    own.push_back({member.target, member.indices, as_input(member.values)});
  return own;
}

CUEMBED_HD LookUpRows member_job(int member, const IndexSelect& select, bool nan_if_bad = false) {
  return {lookup_of_rows(select.indices, select.out.rows, select.input.rows, member), select.input,
          nan_if_bad};
}

}  // namespace detail
}  // namespace cuembed

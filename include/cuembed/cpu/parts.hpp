// Work on a set of tables. The parts run one after another, each on all the threads.
#pragma once

#include <algorithm>
#include <vector>

#include "cuembed/core/parts.hpp"
#include "cuembed/cpu/gather_reduce.hpp"

namespace cuembed::detail::cpu {

template <class T>
void upload(CpuContext& /*context*/, const std::vector<T>& values, T* destination) {
  std::copy(values.begin(), values.end(), destination);
}

inline void zero_gradients(CpuContext& context, const std::vector<CompressedGrad>& grads,
                           const CompressedGrad* /*uploaded*/) {
  for (const CompressedGrad& grad : grads) zero_rows(context, grad.values);
}

template <class Parts, class Reducer>
void gather_reduce_parts(CpuContext& context, const Parts& parts, const PartsShape& shape,
                         Reducer reducer) {
  const std::size_t lasting = context.mark();
  for (int p = 0; p < shape.count; ++p, context.rewind(lasting)) {
    const auto part = parts(p);
    if (part.source.width() == 0) continue;
    gather_reduce(context, part.segments, part.source, reducer, part.sink);
  }
  parts.done();
}

}  // namespace cuembed::detail::cpu

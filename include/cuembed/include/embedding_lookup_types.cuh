/// The types of the pointer-style API, for programs written for NVIDIA's cuEmbed.
/// docs/migrating.md lists the differences.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

#include "cuembed/detail/pointer_api/combine_mode.hpp"  // CombineMode: kSum, kMean or kConcat

namespace cuembed {

/// The type of a table's numbers, and so of its weights.
template <class T>
struct GetElemType {
  using Type = T;
};

template <class T>
using GetElemT = typename GetElemType<T>::Type;

}  // namespace cuembed

// The CUDA back end, as ops/declarations.hpp describes one.
#pragma once

#include "cuembed/detail/cuda/copy/row_copy.cuh"
#include "cuembed/detail/cuda/copy/upload.cuh"
#include "cuembed/detail/cuda/reduce/bad_bags.cuh"
#include "cuembed/detail/cuda/reduce/gather_reduce.cuh"
#include "cuembed/detail/cuda/reduce/misaligned_codes.cuh"
#include "cuembed/detail/cuda/reduce/parts.cuh"
#include "cuembed/detail/cuda/runtime/context.cuh"
#include "cuembed/detail/cuda/runtime/lists.cuh"
#include "cuembed/detail/cuda/score/row_order.cuh"
#include "cuembed/detail/cuda/score/row_reduce.cuh"
#include "cuembed/detail/cuda/sort/by_table.cuh"
#include "cuembed/detail/cuda/sort/transpose.cuh"

// The CUDA back end, as ops/declarations.hpp describes one.
#pragma once

#include "cuembed/cuda/bad_bags.cuh"
#include "cuembed/cuda/context.cuh"
#include "cuembed/cuda/gather_reduce.cuh"
#include "cuembed/cuda/lists.cuh"
#include "cuembed/cuda/parts.cuh"
#include "cuembed/cuda/row_copy.cuh"
#include "cuembed/cuda/row_reduce.cuh"
#include "cuembed/cuda/transpose.cuh"
#include "cuembed/cuda/upload.cuh"

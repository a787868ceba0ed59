#pragma once

#include "cuembed/detail/cpu/backend.hpp"

#if defined(__CUDACC__)
#include "cuembed/detail/cuda/backend.cuh"
#endif

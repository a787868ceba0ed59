#pragma once

#include "cuembed/cpu/backend.hpp"

#if defined(__CUDACC__)
#include "cuembed/cuda/backend.cuh"
#endif

/// The whole library. Under nvcc it brings the CUDA back end too.
#pragma once

#include "cuembed/backward.hpp"
#include "cuembed/cached_table.hpp"
#include "cuembed/dynamic_table.hpp"
#include "cuembed/forward.hpp"
#include "cuembed/gemv.hpp"
#include "cuembed/group_index.hpp"
#include "cuembed/init.hpp"
#include "cuembed/jagged.hpp"
#include "cuembed/optimizers.hpp"
#include "cuembed/quantized.hpp"
#include "cuembed/table_set.hpp"
#include "cuembed/top_k.hpp"
#include "cuembed/transpose.hpp"
#include "cuembed/vec.hpp"
#include "cuembed/weights_grad.hpp"

#if defined(__CUDACC__)
#include "cuembed/cuda_errors.hpp"
#endif

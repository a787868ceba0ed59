/// `vec<T, N>`, a short vector of any number type for writing kernels in; docs/vec.md is its
/// manual.
///
///     const auto x = cuembed::cast<float>(cuembed::load<8>(halves));  // one 16-byte load
///     cuembed::store(halves, cuembed::cast<cuembed::float16>(where(x > 0, x, exp(x) - 1)));
///
/// It needs nothing else of the library, and compiles as C++17 with nvcc, NVRTC, hipcc or a plain
/// host compiler.
#pragma once

#include "cuembed/detail/vec/access.hpp"
#include "cuembed/detail/vec/arrange.hpp"
#include "cuembed/detail/vec/fast_math.hpp"
#include "cuembed/detail/vec/native.hpp"
#include "cuembed/detail/vec/reductions.hpp"
#include "cuembed/detail/vec/saturate.hpp"

// The math functions on an NVIDIA GPU's approximating instructions, most of which take subnormal
// floats for zero. For double, and on other processors, they keep the usual accuracy.
#pragma once

#include "cuembed/detail/vec/math.hpp"

namespace cuembed {
namespace detail::elementwise {

// Defines an operation that is `instruction` for a float on the GPU, and `exact` otherwise.
#if CUEMBED_SM > 0
#define CUEMBED_APPROXIMATION(Operation, instruction, exact)       \
  struct Operation {                                               \
    CUEMBED_HD double operator()(double x) const { return exact; } \
    CUEMBED_HD float operator()(float x) const {                   \
      asm(instruction " %0, %0;" : "+f"(x));                       \
      return x;                                                    \
    }                                                              \
  };
#else
#define CUEMBED_APPROXIMATION(Operation, instruction, exact)       \
  struct Operation {                                               \
    CUEMBED_HD double operator()(double x) const { return exact; } \
    CUEMBED_HD float operator()(float x) const { return exact; }   \
  };
#endif

CUEMBED_APPROXIMATION(FastLog2, "lg2.approx.ftz.f32", ::log2(x))
CUEMBED_APPROXIMATION(FastSin, "sin.approx.ftz.f32", ::sin(x))
CUEMBED_APPROXIMATION(FastCos, "cos.approx.ftz.f32", ::cos(x))
CUEMBED_APPROXIMATION(FastSqrt, "sqrt.approx.ftz.f32", ::sqrt(x))
CUEMBED_APPROXIMATION(FastRsqrt, "rsqrt.approx.ftz.f32", Rsqrt{}(x))
CUEMBED_APPROXIMATION(FastRcp, "rcp.approx.ftz.f32", 1 / x)

#undef CUEMBED_APPROXIMATION

// These compose the instructions in float, so that a small float is rounded only at the end.
struct FastExp {
  CUEMBED_HD double operator()(double x) const { return ::exp(x); }
  CUEMBED_HD float operator()(float x) const {
    return CUEMBED_SM > 0 ? FastExp2{}(x * 0x1.715476p0F) : ::expf(x);
  }
};

struct FastLog {
  CUEMBED_HD double operator()(double x) const { return ::log(x); }
  CUEMBED_HD float operator()(float x) const {
    return CUEMBED_SM > 0 ? FastLog2{}(x) * 0x1.62e43p-1F : ::logf(x);
  }
};

struct FastTan {
  CUEMBED_HD double operator()(double x) const { return ::tan(x); }
  CUEMBED_HD float operator()(float x) const {
    return CUEMBED_SM > 0 ? FastSin{}(x)*FastRcp{}(FastCos{}(x)) : ::tanf(x);
  }
};

struct FastDivide {
  CUEMBED_HD double operator()(double a, double b) const { return a / b; }
  CUEMBED_HD float operator()(float a, float b) const {
    return CUEMBED_SM > 0 ? a * FastRcp{}(b) : a / b;
  }
};

struct FastPow {
  CUEMBED_HD double operator()(double a, double b) const { return ::pow(a, b); }
  CUEMBED_HD float operator()(float a, float b) const {
    return CUEMBED_SM > 0 ? FastExp2{}(b * FastLog2{}(a)) : ::powf(a, b);
  }
};

}  // namespace detail::elementwise

#define CUEMBED_FAST_FUNCTION(name, Operation)                                           \
  template <class... A, detail::elementwise::IfOperands<A...> = 0>                       \
  CUEMBED_HD auto name(const A&... operands) {                                           \
    return detail::elementwise::run_real(detail::elementwise::Operation{}, operands...); \
  }

CUEMBED_FAST_FUNCTION(fast_exp, FastExp)
CUEMBED_FAST_FUNCTION(fast_exp2, FastExp2)
CUEMBED_FAST_FUNCTION(fast_log, FastLog)
CUEMBED_FAST_FUNCTION(fast_log2, FastLog2)
CUEMBED_FAST_FUNCTION(fast_pow, FastPow)  // of a positive base
CUEMBED_FAST_FUNCTION(fast_sin, FastSin)
CUEMBED_FAST_FUNCTION(fast_cos, FastCos)
CUEMBED_FAST_FUNCTION(fast_tan, FastTan)
CUEMBED_FAST_FUNCTION(fast_tanh, FastTanh)
CUEMBED_FAST_FUNCTION(fast_sqrt, FastSqrt)
CUEMBED_FAST_FUNCTION(fast_rsqrt, FastRsqrt)
CUEMBED_FAST_FUNCTION(fast_rcp, FastRcp)
CUEMBED_FAST_FUNCTION(fast_divide, FastDivide)

#undef CUEMBED_FAST_FUNCTION

}  // namespace cuembed

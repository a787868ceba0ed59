// The instructions that work on two 16-bit numbers at once. `on_pair` exists for an operation and
// a type only where the GPU being compiled for has one.
#pragma once

#include "cuembed/detail/vec/essentials.hpp"
#include "cuembed/detail/vec/operations.hpp"

namespace cuembed::detail::elementwise {

#define CUEMBED_UNARY_INSTRUCTION(Operation, T, name)    \
  CUEMBED_HD Paired<T> on_pair(Operation, Paired<T> x) { \
    unsigned bits;                                       \
    asm(name " %0, %1;" : "=r"(bits) : "r"(x.bits()));   \
    return Paired<T>::of(bits);                          \
  }

// A comparison gives all ones in the halves where it holds.
#define CUEMBED_BINARY_INSTRUCTION(Operation, T, name)                    \
  CUEMBED_HD Paired<T> on_pair(Operation, Paired<T> a, Paired<T> b) {     \
    unsigned bits;                                                        \
    asm(name " %0, %1, %2;" : "=r"(bits) : "r"(a.bits()), "r"(b.bits())); \
    return Paired<T>::of(bits);                                           \
  }

#if CUEMBED_SM >= 800
CUEMBED_BINARY_INSTRUCTION(Add, float16, "add.f16x2")
CUEMBED_BINARY_INSTRUCTION(Subtract, float16, "sub.f16x2")
CUEMBED_BINARY_INSTRUCTION(Multiply, float16, "mul.f16x2")
CUEMBED_BINARY_INSTRUCTION(Lesser, float16, "min.f16x2")
CUEMBED_BINARY_INSTRUCTION(Greater, float16, "max.f16x2")
CUEMBED_BINARY_INSTRUCTION(IsEqual, float16, "set.eq.u32.f16x2")
CUEMBED_BINARY_INSTRUCTION(IsLess, float16, "set.lt.u32.f16x2")
CUEMBED_BINARY_INSTRUCTION(IsAtMost, float16, "set.le.u32.f16x2")
CUEMBED_UNARY_INSTRUCTION(Negate, float16, "neg.f16x2")
CUEMBED_UNARY_INSTRUCTION(Absolute, float16, "abs.f16x2")
CUEMBED_UNARY_INSTRUCTION(FastExp2, float16, "ex2.approx.f16x2")
CUEMBED_UNARY_INSTRUCTION(FastTanh, float16, "tanh.approx.f16x2")

CUEMBED_BINARY_INSTRUCTION(Lesser, bfloat16, "min.bf16x2")
CUEMBED_BINARY_INSTRUCTION(Greater, bfloat16, "max.bf16x2")
CUEMBED_UNARY_INSTRUCTION(Negate, bfloat16, "neg.bf16x2")
CUEMBED_UNARY_INSTRUCTION(Absolute, bfloat16, "abs.bf16x2")
#endif

#if CUEMBED_SM >= 900
CUEMBED_BINARY_INSTRUCTION(Add, bfloat16, "add.bf16x2")
CUEMBED_BINARY_INSTRUCTION(Subtract, bfloat16, "sub.bf16x2")
CUEMBED_BINARY_INSTRUCTION(Multiply, bfloat16, "mul.bf16x2")
CUEMBED_BINARY_INSTRUCTION(IsEqual, bfloat16, "set.eq.u32.bf16x2")
CUEMBED_BINARY_INSTRUCTION(IsLess, bfloat16, "set.lt.u32.bf16x2")
CUEMBED_BINARY_INSTRUCTION(IsAtMost, bfloat16, "set.le.u32.bf16x2")
CUEMBED_UNARY_INSTRUCTION(FastExp2, bfloat16, "ex2.approx.ftz.bf16x2")
CUEMBED_UNARY_INSTRUCTION(FastTanh, bfloat16, "tanh.approx.bf16x2")

// Not `add.s16x2` or `add.u16x2`: ptxas 13.0 drops a constant operand if only the low half is used.
CUEMBED_BINARY_INSTRUCTION(Lesser, short, "min.s16x2")
CUEMBED_BINARY_INSTRUCTION(Greater, short, "max.s16x2")
CUEMBED_BINARY_INSTRUCTION(Lesser, unsigned short, "min.u16x2")
CUEMBED_BINARY_INSTRUCTION(Greater, unsigned short, "max.u16x2")
#elif CUEMBED_SM >= 800
// Before Hopper, bfloat16 has only the fused form, which these complete with 1, -1 and -0.
CUEMBED_HD Paired<bfloat16> on_pair(Add, Paired<bfloat16> a, Paired<bfloat16> b) {
  return fused(a, Paired<bfloat16>::of(0x3f803f80U), b);
}
CUEMBED_HD Paired<bfloat16> on_pair(Subtract, Paired<bfloat16> a, Paired<bfloat16> b) {
  return fused(b, Paired<bfloat16>::of(0xbf80bf80U), a);
}
CUEMBED_HD Paired<bfloat16> on_pair(Multiply, Paired<bfloat16> a, Paired<bfloat16> b) {
  return fused(a, b, Paired<bfloat16>::of(0x80008000U));
}
#endif

#undef CUEMBED_UNARY_INSTRUCTION
#undef CUEMBED_BINARY_INSTRUCTION

template <class Void, class Operation, class... T>
inline constexpr bool has_instruction = false;
template <class Operation, class... T>
inline constexpr bool
    has_instruction<decltype(void(on_pair(Operation{}, Paired<T>{}...))), Operation, T...> = true;

}  // namespace cuembed::detail::elementwise

// The CPU back end. See ops/declarations.hpp for what a back end provides.
#pragma once

#include "cuembed/detail/cpu/copy/row_copy.hpp"
#include "cuembed/detail/cpu/reduce/gather_reduce.hpp"
#include "cuembed/detail/cpu/reduce/parts.hpp"
#include "cuembed/detail/cpu/runtime/check_entries.hpp"
#include "cuembed/detail/cpu/runtime/context.hpp"
#include "cuembed/detail/cpu/runtime/lists.hpp"
#include "cuembed/detail/cpu/score/row_reduce.hpp"
#include "cuembed/detail/cpu/sort/transpose.hpp"

namespace cuembed::detail {

template <>
struct ContextOf<Cpu> {
  using type = cpu::CpuContext;
};

}  // namespace cuembed::detail

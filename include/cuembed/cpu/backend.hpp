// The CPU back end. See ops/declarations.hpp for what a back end provides.
#pragma once

#include "cuembed/cpu/check_entries.hpp"
#include "cuembed/cpu/context.hpp"
#include "cuembed/cpu/gather_reduce.hpp"
#include "cuembed/cpu/lists.hpp"
#include "cuembed/cpu/parts.hpp"
#include "cuembed/cpu/row_copy.hpp"
#include "cuembed/cpu/row_reduce.hpp"
#include "cuembed/cpu/transpose.hpp"

namespace cuembed::detail {

template <>
struct ContextOf<Cpu> {
  using type = cpu::CpuContext;
};

}  // namespace cuembed::detail

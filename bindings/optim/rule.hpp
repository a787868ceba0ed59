#pragma once

#include "cuembed/detail/optim/registry.hpp"

namespace cuembed::python {

using Rule = detail::BuiltInRule;

}  // namespace cuembed::python

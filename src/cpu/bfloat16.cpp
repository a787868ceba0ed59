#include "cuembed/detail/base/devices.hpp"

using ThisDevice = cuembed::Cpu;
using ThisElement = cuembed::bfloat16;

#include "../element_operations.inc"

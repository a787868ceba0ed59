#include "cuembed/detail/base/devices.hpp"

using ThisDevice = cuembed::Cpu;
using ThisElement = cuembed::float16;

#include "../element_operations.inc"

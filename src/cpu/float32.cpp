#include "cuembed/detail/base/devices.hpp"

using ThisDevice = cuembed::Cpu;
using ThisElement = float;

#include "../element_operations.inc"

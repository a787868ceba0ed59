#include "cuembed/detail/base/devices.hpp"

using ThisDevice = cuembed::Cpu;
using ThisElement = double;

#include "../element_operations.inc"

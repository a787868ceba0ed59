#include "cuembed/detail/base/devices.hpp"

using ThisDevice = cuembed::Cpu;

#include "../drivers.inc"

#include "cuembed/core/devices.hpp"

using ThisDevice = cuembed::Cpu;

#include "../cache.inc"

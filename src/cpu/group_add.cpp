#include "cuembed/detail/base/devices.hpp"

using ThisDevice = cuembed::Cpu;

#include "../group_add.inc"

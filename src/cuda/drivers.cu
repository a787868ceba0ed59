#include "cuembed/detail/base/devices.hpp"

using ThisDevice = cuembed::Cuda;

#include "../drivers.inc"

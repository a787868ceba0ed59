#include "cuembed/core/devices.hpp"

using ThisDevice = cuembed::Cuda;

#include "../cache.inc"

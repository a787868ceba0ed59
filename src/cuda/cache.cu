#include "cuembed/detail/base/devices.hpp"

using ThisDevice = cuembed::Cuda;

#include "../cache.inc"

#include "cuembed/detail/base/devices.hpp"

using ThisDevice = cuembed::Cuda;
using ThisElement = cuembed::bfloat16;

#include "../element_operations.inc"

#include "cuembed/detail/base/devices.hpp"

using ThisDevice = cuembed::Cuda;
using ThisElement = float;

#include "../element_operations.inc"

#include "cuembed/core/devices.hpp"

using ThisDevice = cuembed::Cuda;
using ThisElement = float;

#include "../element_operations.inc"

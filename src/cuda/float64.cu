#include "cuembed/detail/base/devices.hpp"

using ThisDevice = cuembed::Cuda;
using ThisElement = double;

#include "../element_operations.inc"

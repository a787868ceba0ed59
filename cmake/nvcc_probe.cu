// nvcc can build cuembed only if it compiles this. Each release of it refuses the compilers and
// the C and C++ headers that came after it.
#include <cmath>
#include <functional>
#include <mutex>
#include <sstream>

#if __CUDACC_VER_MAJOR__ < 12
#error "cuembed needs nvcc 12.0 or newer"
#endif

__global__ void probe(float* value) { *value = rsqrtf(*value); }

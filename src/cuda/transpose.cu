#include "cuembed/ops/transpose.hpp"

namespace cuembed::detail {

template Transposed run_transpose(const Cuda&, const Bags&, std::int64_t, Mode, Buffer);
template void run_to_coo(const Cuda&, const Transposed&, OutIntegers, OutIntegers, OutFloats);

}  // namespace cuembed::detail

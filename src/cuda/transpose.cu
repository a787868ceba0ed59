#include "cuembed/detail/ops/set_transpose.hpp"

namespace cuembed::detail {

template Transposed run_transpose(const Cuda&, const Bags&, std::int64_t, Mode, Buffer);
template void run_to_coo(const Cuda&, const Transposed&, OutIntegers, OutIntegers, OutFloats);
template void run_place_set(const Cuda&, SetLayout&, Buffer);
template Transposed run_set_transpose(const Cuda&, const SetLayout&, const Bags&, Buffer);

}  // namespace cuembed::detail

// Instantiates the operations on quantized tables, for the including file's `ThisDevice`.
#include "cuembed/detail/ops/quantized.hpp"

namespace cuembed::detail {

using Packed = Matrix<std::uint8_t>;

template QuantizedMatrix run_quantize(const ThisDevice&, Matrix<const float>, Quantization, Packed);
template QuantizedMatrix run_quantize(const ThisDevice&, Matrix<const float16>, Quantization,
                                      Packed);
template QuantizedMatrix run_quantize(const ThisDevice&, Matrix<const bfloat16>, Quantization,
                                      Packed);
template QuantizedMatrix run_quantize(const ThisDevice&, Matrix<const double>, Quantization,
                                      Packed);
template void run_dequantize(const ThisDevice&, const QuantizedMatrix&, OutMatrix);
template void run_quantized_forward(const ThisDevice&, const QuantizedMatrix&, const Bags&, Mode,
                                    OutMatrix);
template void run_quantized_set_forward(const ThisDevice&, const SetLayout&, const Bags&,
                                        OutMatrix);
template void run_quantized_gemv(const ThisDevice&, const QuantizedMatrix&, InFloats, OutFloats);

}  // namespace cuembed::detail

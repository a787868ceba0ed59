// Instantiates the operations on quantized tables, for the including file's `ThisDevice`.
#include "cuembed/detail/ops/pooling.hpp"
#include "cuembed/detail/ops/quantize.hpp"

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
template void run_quantized_gemv(const ThisDevice&, const QuantizedMatrix&, InFloats, OutFloats);

template void pool_group<QuantizedRows<Format<Quantization::int8>>, AnyTraits>(Context<ThisDevice>&,
                                                                               const Tables&,
                                                                               const FormatGroup&,
                                                                               const Pooling&);
template void pool_group<QuantizedRows<Format<Quantization::int4>>, AnyTraits>(Context<ThisDevice>&,
                                                                               const Tables&,
                                                                               const FormatGroup&,
                                                                               const Pooling&);
template void pool_group<QuantizedRows<Format<Quantization::fp8_e4m3>>, AnyTraits>(
    Context<ThisDevice>&, const Tables&, const FormatGroup&, const Pooling&);
template void pool_group<QuantizedRows<Format<Quantization::fp8_e5m2>>, AnyTraits>(
    Context<ThisDevice>&, const Tables&, const FormatGroup&, const Pooling&);

}  // namespace cuembed::detail

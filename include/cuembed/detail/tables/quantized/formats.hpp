// The formats of quantized tables, and how their rows lie in memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuembed/detail/base/checks.hpp"

namespace cuembed {

/// A packed row is a code for each column, and then a tail. The first two are PyTorch's layouts.
///
/// | format | codes                         | tail                        | value               |
/// |--------|-------------------------------|-----------------------------|---------------------|
/// | int8   | unsigned bytes                | float scale, float bias     | scale * code + bias |
/// | int4   | two to a byte, low bits first | float16 scale, float16 bias | scale * code + bias |
/// | fp8_*  | 8-bit floats                  | float scale, 4 unused bytes | scale * code        |
enum class Quantization : std::uint8_t { int8, int4, fp8_e4m3, fp8_e5m2 };

CUEMBED_HD constexpr std::int64_t packed_row_bytes(Quantization format, std::int64_t width) {
  return format == Quantization::int4 ? width - width / 2 + 4 : width + 8;
}

/// Packed rows, at any alignment. `width` counts columns, and `stride` bytes.
struct QuantizedMatrix {
  const std::uint8_t* data = nullptr;
  Quantization format = Quantization::int8;
  std::int64_t rows = 0;
  std::int64_t width = 0;
  std::int64_t stride = packed_row_bytes(format, width);
};

namespace detail {

template <Quantization F>
struct Format {
  static constexpr Quantization value = F;
  static constexpr bool is_integer = F == Quantization::int8 || F == Quantization::int4;
  static constexpr int code_bits = F == Quantization::int4 ? 4 : 8;
  /// The type of the scale and of the bias.
  using Factor = std::conditional_t<F == Quantization::int4, float16, float>;
  using Float8 = std::conditional_t<F == Quantization::fp8_e4m3, float8_e4m3, float8_e5m2>;
  static constexpr int tail_bytes = 2 * sizeof(Factor);

  CUEMBED_HD static constexpr float largest_code() {
    if (is_integer) return (1 << code_bits) - 1;
    return F == Quantization::fp8_e4m3 ? 448 : 57344;
  }

  CUEMBED_HD static constexpr std::uint32_t byte_of(std::uint32_t column) {
    return column / (8 / code_bits);
  }

  /// The bytes that hold the first `columns` codes.
  CUEMBED_HD static constexpr std::uint32_t code_bytes(std::uint32_t columns) {
    return byte_of(columns + 8 / code_bits - 1);
  }
};

inline void check_format(Operation operation, const char* name, Quantization format) {
  require(format <= Quantization::fp8_e5m2, operation, "the format of ", name, " is ",
          static_cast<int>(format), ", expected int8, int4, fp8_e4m3 or fp8_e5m2");
}

/// Calls `f` with the `Format` that `format` names. A kernel's has been checked before its launch.
CUEMBED_CALLS_EITHER_SIDE
template <class F>
CUEMBED_HD void with_format(Quantization format, const F& f) {
  switch (format) {
    case Quantization::int8:
      return f(Format<Quantization::int8>{});
    case Quantization::int4:
      return f(Format<Quantization::int4>{});
    case Quantization::fp8_e4m3:
      return f(Format<Quantization::fp8_e4m3>{});
    case Quantization::fp8_e5m2:
      return f(Format<Quantization::fp8_e5m2>{});
  }
#if !defined(__CUDA_ARCH__)
  check_format(Operation::quantize, "the table", format);
#endif
}

/// The codes that a lane of the GPU's gather-reduce takes, whatever the rows' width and alignment.
inline constexpr int lane_codes = 8;
/// A lane takes as many halves, so work on quantized rows is planned for this type.
inline constexpr DType planned_dtype = DType::float16;

/// The matrix that work is planned for. Its stride still counts bytes.
inline InMatrix as_planned(const QuantizedMatrix& m) {
  return {m.data, planned_dtype, m.rows, m.width, m.stride};
}

inline QuantizedMatrix as_quantized(const InMatrix& planned, Quantization format) {
  return {static_cast<const std::uint8_t*>(planned.data), format, planned.rows, planned.width,
          planned.stride};
}

/// The columns that one load may take on the GPU, 8, 2 or 1, such that their codes and the row's
/// tail are aligned.
inline int access_width(const QuantizedMatrix& m) {
  const bool is_int4 = m.format == Quantization::int4;
  const std::size_t bytes =
      widest_access(reinterpret_cast<std::uintptr_t>(m.data) | static_cast<std::size_t>(m.stride));
  const auto columns = widest_access(static_cast<std::size_t>(m.width) | (is_int4 ? 2 : 1) * bytes);
  return columns >= 8 ? 8 : (columns >= 2 ? 2 : 1);
}

inline Region region(const char* name, const QuantizedMatrix& m) {
  return region_of_rows(name, m.data, m.rows, packed_row_bytes(m.format, m.width), m.stride);
}

/// Packed rows may start anywhere, on either device.
inline void check_table(Operation operation, const char* name, const QuantizedMatrix& m,
                        bool /*on_gpu*/ = false) {
  check_format(operation, name, m.format);
  check_extents(operation, name, as_planned(m));
}

}  // namespace detail
}  // namespace cuembed

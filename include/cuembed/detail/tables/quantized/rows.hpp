// A quantized table as a source of the engines. See sources.hpp.
#pragma once

#include <cstdint>

#include "cuembed/detail/engine/reducers.hpp"
#include "cuembed/detail/engine/sources.hpp"
#include "cuembed/detail/tables/quantized/formats.hpp"

namespace cuembed::detail {

/// One of a word's bytes as a float. Placed in the low bits of 2^23 it takes two quick
/// instructions, where the GPU's conversion runs at an eighth of their rate.
CUEMBED_HD float byte_as_float(std::uint32_t word, int byte) {
#if defined(__CUDA_ARCH__)
  return __uint_as_float(__byte_perm(word, 0x4b000000U, 0x7650 + byte)) - 0x1p23F;
#else
  return static_cast<float>((word >> (8 * byte)) & 0xffU);
#endif
}

/// `scale * code + bias` for the 8 codes of a word. A mask leaves two of them as subnormal halves,
/// which the GPU widens in one instruction each. A float16 scale has room to undo their smallness.
CUEMBED_HD vec<float, 8> nibble_values(std::uint32_t word, float scale, float bias) {
  vec<float, 8> values;
  CUEMBED_UNROLL
  for (int i = 0; i < 4; ++i) {
    const std::uint32_t pair = (word >> (i / 2 * 8)) & (0x000f000fU << (i % 2 * 4));
    const auto small = cast<float>(bit_cast<vec<float16, 2>>(pair));
    const float large = scale * (i % 2 == 0 ? 0x1p24F : 0x1p20F);
    values[i] = large * small[0] + bias;
    values[i + 4] = large * small[1] + bias;
  }
  return values;
}

/// N columns of a packed row, with its tail. It stays in whole words until it is `widened`, so that
/// loads in flight take few registers.
template <class Format, int N>
struct Coded {
  static constexpr int code_words = ceil_div(N * Format::code_bits, 32);

  std::uint32_t codes[code_words];
  std::uint32_t tail[Format::tail_bytes / 4];

  /// Returns the scale and the bias.
  template <class Math>
  CUEMBED_HD vec<float, 2> factors() const {
    return Math::template cast<float>(bit_cast<vec<typename Format::Factor, 2>>(tail));
  }

  template <class Math>
  CUEMBED_HD vec<float, N> numbers() const {
    if constexpr (Math::has_selects && N == 8) {
      return Math::template code_numbers<Format>(codes);
    } else if constexpr (Format::is_integer) {
      vec<float, N> result;
      CUEMBED_UNROLL
      for (int i = 0; i < N; ++i) {
        result[i] = Format::code_bits == 8
                        ? byte_as_float(codes[i / 4 % code_words], i % 4)
                        : byte_as_float((codes[0] >> (i % 2 * 4)) & 0x0f0f0f0fU, i / 2);
      }
      return result;
    } else {
      vec<typename Format::Float8, N> small;
      memcpy(&small, codes, N);
      return cast<float>(small);
    }
  }
};

template <class Acc, class Math, class Format, int N>
CUEMBED_HD vec<float, N> widened(const Coded<Format, N>& coded) {
  const vec<float, 2> tail = coded.template factors<Math>();
#if defined(__CUDA_ARCH__)
  if constexpr (Format::code_bits == 4 && N == 8) {
    return nibble_values(coded.codes[0], tail[0], tail[1]);
  } else
#endif
  {
    return Math::fma(tail[0], coded.template numbers<Math>(),
                     vec<float, N>::filled(Format::is_integer ? tail[1] : -0.0F));
  }
}

/// Without a bias, the scale can go with the weight.
template <class Math, class Format, int N>
CUEMBED_HD vec<float, N> weighted_sum(float weight, const Coded<Format, N>& coded,
                                      const vec<float, N>& sum) {
  if constexpr (Format::is_integer) {
    return Math::fma(weight, widened<float, Math>(coded), sum);
  } else {
    return Math::fma(weight * coded.template factors<Math>()[0], coded.template numbers<Math>(),
                     sum);
  }
}

/// Fills `words` with `Bytes` bytes from an address that, on the GPU, is aligned to `Piece` bytes.
template <int Bytes, int Piece, int Words>
CUEMBED_HD void load_bytes(const std::uint8_t* address, std::uint32_t (&words)[Words]) {
#if defined(__CUDA_ARCH__)
  if constexpr (Piece >= 4) {
    const auto whole = load_input<Words>(reinterpret_cast<const std::uint32_t*>(address));
    CUEMBED_UNROLL
    for (int i = 0; i < Words; ++i) words[i] = whole[i];
  } else {
    using Word = std::conditional_t<Piece == 2, std::uint16_t, std::uint8_t>;
    CUEMBED_UNROLL
    for (int at = 0; at < Bytes; at += Piece) {
      const std::uint32_t word = __ldg(reinterpret_cast<const Word*>(address + at));
      words[at / 4] = at % 4 == 0 ? word : words[at / 4] | word << (at % 4 * 8);
    }
  }
#else
  words[0] = 0;
  copy_bytes<Bytes>(words, address);
#endif
}

template <class Format>
struct QuantizedRows {
  using Element = float16;  // see `as_planned`
  using Stored = std::uint8_t;
  static constexpr int column_bits = Format::code_bits;
  static constexpr int tail_bytes = Format::tail_bytes;

  /// The handle holds both addresses, so that an absent row can point both at a few zeros.
  struct alignas(16) Row {
    const std::uint8_t* codes;
    const std::uint8_t* tail;
  };

  /// This matrix's width counts columns, and its stride bytes.
  Matrix<const std::uint8_t> matrix;

  std::int64_t rows() const { return matrix.rows; }
  CUEMBED_HD int width() const { return static_cast<int>(matrix.width); }
  std::int64_t row_bytes() const { return packed_row_bytes(Format::value, matrix.width); }
  int access_width() const {
    return detail::access_width(
        QuantizedMatrix{matrix.data, Format::value, matrix.rows, matrix.width, matrix.stride});
  }

  CUEMBED_HD Row locate(std::int64_t id, std::int32_t /*position*/) const {
    return {matrix.row(id), matrix.row(id) + Format::code_bytes(width())};
  }

  CUEMBED_HD static const std::uint8_t* address(Row row, int column = 0) {
    return row.codes + Format::byte_of(column);
  }

  CUEMBED_HD static Row stand_in(const void* zeros, int first_column) {
    const auto* bytes = static_cast<const std::uint8_t*>(zeros);
    return {bytes - Format::byte_of(first_column), bytes};
  }

  template <int N>
  CUEMBED_HD Coded<Format, N> read(Row row, int column) const {
    constexpr int bytes = Format::code_bytes(N);
    Coded<Format, N> coded;
    load_bytes<tail_bytes, bytes>(row.tail, coded.tail);
#if !defined(__CUDA_ARCH__)
    // The host also reads blocks from odd columns. The extra bytes lie within the row's tail.
    if constexpr (Format::code_bits == 4) {
      std::conditional_t<N == 8, std::uint64_t, std::uint32_t> bits = 0;
      copy_bytes<sizeof(bits)>(&bits, address(row, column));
      coded.codes[0] = static_cast<std::uint32_t>(bits >> ((column & 1) * 4));
      return coded;
    }
#endif
    load_bytes<bytes, bytes>(address(row, column), coded.codes);
    if constexpr (Format::code_bits == 4 && N == 1) coded.codes[0] >>= (column & 1) * 4;
    return coded;
  }
};

template <class Format>
inline constexpr bool is_quantized<QuantizedRows<Format>> = true;

/// Calls `f` with the table as a source.
template <class F>
void with_source(const QuantizedMatrix& table, const F& f) {
  with_format(table.format, [&](auto format) {
    f(QuantizedRows<decltype(format)>{{table.data, table.rows, table.width, table.stride}});
  });
}

}  // namespace cuembed::detail

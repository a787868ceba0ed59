// A source and a sink for quantized rows that do not consist of aligned groups of 8 codes. A lane
// still takes 8 codes, which it shifts out of the aligned words around them. On an H200 that is up
// to twice as fast as loading one or two codes at a time.
#pragma once

#include <type_traits>

#include "cuembed/detail/cuda/runtime/context.cuh"
#include "cuembed/detail/engine/sinks.hpp"
#include "cuembed/detail/tables/quantized/rows.hpp"

namespace cuembed::detail {
namespace cuda {

/// Loads a word from any address. It reads nothing past the word's last byte, with which a table
/// may end.
template <class Bits>
__device__ __forceinline__ Bits load_misaligned(const std::uint8_t* address) {
  const unsigned skipped = reinterpret_cast<std::uintptr_t>(address) % sizeof(Bits);
  const std::uint8_t* const next = address - skipped + sizeof(Bits);
  const Bits first = __ldg(reinterpret_cast<const Bits*>(next) - 1);
  // The bytes from `next` on come in a piece of 4, 2 or 1 for each bit of their count.
  const auto piece = [&](auto zero) {
    using Piece = decltype(zero);
    const unsigned at = skipped & ~(2 * sizeof(Piece) - 1);
    const auto* const own = reinterpret_cast<const Piece*>(next + at);
    return Bits{(skipped & sizeof(Piece)) != 0 ? __ldg(own) : zero} << 8 * at;
  };
  const Bits rest = piece(std::uint32_t{}) | piece(std::uint16_t{}) | piece(std::uint8_t{});
  return first >> 8 * skipped | rest << 8 << 8 * (sizeof(Bits) - 1 - skipped);
}

/// Its width is rounded up to whole lanes. The extra columns hold garbage, which `Trimmed` drops.
template <class Format>
struct MisalignedRows : QuantizedRows<Format> {
  using Aligned = QuantizedRows<Format>;
  using Tail = std::conditional_t<Format::tail_bytes == 8, std::uint64_t, std::uint32_t>;

  /// A misaligned tail takes several loads, so it is read once for the row and not in each lane.
  struct alignas(16) Row {
    const std::uint8_t* codes;
    Tail tail;
  };

  CUEMBED_HD int width() const { return round_up(Aligned::width(), lane_codes); }
  static int access_width() { return lane_codes; }

  __device__ Row locate(std::int64_t id, std::int32_t position) const {
    const auto row = Aligned::locate(id, position);
    return {row.codes, load_misaligned<Tail>(row.tail)};
  }

  __device__ static Row stand_in(const void* zeros, int first_column) {
    return {Aligned::stand_in(zeros, first_column).codes, 0};
  }

  template <int N>
  __device__ __forceinline__ Coded<Format, N> read(Row row, int column) const {
    constexpr int count = Coded<Format, N>::code_words;
    const std::uint8_t* const address = row.codes + Format::byte_of(column);
    const unsigned skipped = reinterpret_cast<std::uintptr_t>(address) % 4;
    const auto* const aligned = reinterpret_cast<const std::uint32_t*>(address - skipped);
    std::uint32_t words[count + 1] = {};
    CUEMBED_UNROLL
    for (int i = 0; i < count; ++i) words[i] = __ldg(aligned + i);
    // The last word is read only if it holds a code, since it could otherwise pass the row's end.
    if (skipped + Format::code_bytes(smaller(Aligned::width() - column, N)) > 4 * count)
      words[count] = __ldg(aligned + count);

    Coded<Format, N> coded;
    CUEMBED_UNROLL
    for (int i = 0; i < count; ++i)
      coded.codes[i] = __funnelshift_r(words[i], words[i + 1], 8 * skipped);
    memcpy(coded.tail, &row.tail, sizeof(Tail));
    return coded;
  }
};

/// With this, a sink stores only the columns that the output has, at any alignment.
struct TrimmedMath : PortableMath {};

template <class T, int N>
CUEMBED_HD void store_columns(TrimmedMath /*math*/, Matrix<T> out, std::int64_t row, int column,
                              const vec<T, N>& values) {
  T* const address = out.row(row) + column;
  const int left = static_cast<int>(out.width) - column;
  if (((reinterpret_cast<std::uintptr_t>(address) / sizeof(T) | left) & 1U) == 0) {
    CUEMBED_UNROLL
    for (int i = 0; i < N; i += 2) {
      if (i < left) store_output(address + i, vec<T, 2>{{values[i], values[i + 1]}});
    }
  } else {
    CUEMBED_UNROLL
    for (int i = 0; i < N; ++i) {
      if (i < left) address[i] = values[i];
    }
  }
}

/// A forward's sink for `MisalignedRows`.
template <class Sink>
struct Trimmed : Sink {
  static int access_width() { return lane_codes; }

  template <class Math, class State>
  CUEMBED_HD void write(std::uint32_t bag, int column, const State& state) const {
    Sink::template write<TrimmedMath>(bag, column, state);
  }
};

/// Calls `f(Type<Source>{}, sink)` with the source and the sink that suit `access`, the columns
/// that the rows and the output are both aligned for.
template <class Format, class Sink, class F>
void with_quantized_source(CudaContext& /*context*/, Type<QuantizedRows<Format>> source,
                           const Sink& sink, int access, const F& f) {
  access >= lane_codes ? f(source, sink) : f(Type<MisalignedRows<Format>>{}, Trimmed<Sink>{sink});
}

}  // namespace cuda

template <class Format>
inline constexpr bool is_quantized<cuda::MisalignedRows<Format>> = true;

}  // namespace cuembed::detail

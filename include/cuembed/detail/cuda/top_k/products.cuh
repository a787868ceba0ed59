// The products of a warp's 32 staged rows with a tile of queries, on tensor cores or by FMA.
//
// In both, a thread has R adjacent rows, from R * (lane % (32 / R)) on, and P queries, which are R
// apart from lane / (32 / R) on. A sum runs along its row in one order, whatever R and P are, so
// scoring a row again gives the same bits.
#pragma once

#include <cstdint>

#include "cuembed/detail/cuda/top_k/stages.cuh"

namespace cuembed::detail::cuda {

/// The chunk that a warp is to multiply, in shared memory.
struct StagedChunk {
  const std::uint8_t* rows;
  const std::uint8_t* queries;
  /// The columns that are real. Zeros follow them.
  int columns;
};

template <int R, int P>
struct TileSums {
  static constexpr int rows = R;
  static constexpr int queries = P;
  static constexpr int row_lanes = warp_lanes / R;
  /// The blocks for each multiprocessor that the registers allow without a spill.
  static constexpr int resident_blocks = P <= 2 ? 3 : 16 / P;

  float dots[P][R] = {};
  /// The rows' sums of squares, for the cosine.
  float squares[R] = {};

  __device__ static int row_lane() { return lane_id() % row_lanes; }
  /// It is opaque, or an address for each query would be held in registers through the whole table.
  __device__ static int query_lane() { return R == 1 ? 0 : opaque(lane_id() / row_lanes); }
};

/// Eight columns of a staged row, from their bits.
template <class T>
__device__ __forceinline__ vec<float, 8> decode(Type<MatrixRows<T>> /*source*/,
                                                const std::uint32_t* words,
                                                const vec<std::uint32_t, 2>& /*tail*/) {
  vec<T, 8> numbers;
  memcpy(&numbers, words, sizeof(numbers));
  return cast<float>(numbers);
}

template <class Format>
__device__ __forceinline__ vec<float, 8> decode(Type<QuantizedRows<Format>> /*source*/,
                                                const std::uint32_t* words,
                                                const vec<std::uint32_t, 2>& tail) {
  Coded<Format, 8> coded;
  memcpy(coded.codes, words, sizeof(coded.codes));
  memcpy(coded.tail, &tail, sizeof(coded.tail));
  return widened<float, PortableMath>(coded);
}

/// Serves every format, with float32 queries. The format is a run-time branch around the inner
/// loop, so that all formats share the rest of a kernel.
template <int R, int P>
struct FmaProducts : TileSums<R, P> {
  using Base = TileSums<R, P>;

  __device__ __forceinline__ void add(const Search& search, const StageLayout& layout,
                                      const StagedChunk& chunk) {
    const auto add_as = [&](auto source) { add_columns(source, layout, chunk, search.is_cosine); };
    const StorageFormat format = search.table.format;
    if (format.is_quantized) {
      with_format(format.quantization,
                  [&](auto codes) { add_as(Type<QuantizedRows<decltype(codes)>>{}); });
    } else {
      with_dtype(format.dtype,
                 [&](auto type) { add_as(Type<MatrixRows<typename decltype(type)::type>>{}); });
    }
  }

  __device__ __forceinline__ void gather_squares() {}

 private:
  template <class Source>
  __device__ __forceinline__ void add_columns(Type<Source> source, const StageLayout& layout,
                                              const StagedChunk& chunk, bool wants_squares) {
    // A thread with a row to itself reads 16 bytes or more, since less would conflict in the banks.
    constexpr int step_words = Source::column_bits / 4;
    constexpr int steps = R == 1 && step_words < 4 ? 4 / step_words : 1;
    const std::uint8_t* const first_row = chunk.rows + Base::row_lane() * layout.row_pitch();
    const std::uint8_t* const first_query =
        chunk.queries + Base::query_lane() * layout.query_pitch();
    const int row_step = Base::row_lanes * layout.row_pitch();
    const int query_step = R * layout.query_pitch();
    vec<std::uint32_t, 2> tails[R] = {};
    if constexpr (is_quantized<Source>) {
      CUEMBED_UNROLL
      for (int i = 0; i < R; ++i) tails[i] = read<2>(first_row + i * row_step + layout.chunk_bytes);
    }
#pragma unroll(P == 1 ? 2 : 1)
    for (int first = 0; first < chunk.columns; first += 8 * steps) {
      vec<std::uint32_t, steps * step_words> words[R];
      CUEMBED_UNROLL
      for (int i = 0; i < R; ++i) {
        words[i] =
            read<steps * step_words>(first_row + i * row_step + first / 8 * Source::column_bits);
      }
      vec<float, 8> values[steps][R];
      CUEMBED_UNROLL
      for (int n = 0; n < steps * R; ++n) {
        values[n / R][n % R] = decode(source, &words[n % R][n / R * step_words], tails[n % R]);
      }
      // A code of zero stands for the bias, and not for zero.
      if (is_quantized<Source> && first + 8 * steps > chunk.columns) {
        CUEMBED_UNROLL
        for (int n = 0; n < steps * R * 8; ++n) {
          if (first + n / R >= chunk.columns) values[n / R / 8][n % R][n / R % 8] = 0;
        }
      }
      if (wants_squares) {
        CUEMBED_UNROLL
        for (int n = 0; n < steps * R * 8; ++n) {
          const float value = values[n / R / 8][n % R][n / R % 8];
          this->squares[n % R] = fmaf(value, value, this->squares[n % R]);
        }
      }
      CUEMBED_UNROLL
      for (int step = 0; step < steps; ++step) {
        multiply(values[step], first_query + (first + 8 * step) * 4, query_step);
      }
    }
  }

  __device__ __forceinline__ void multiply(const vec<float, 8> (&values)[R],
                                           const std::uint8_t* queries, int query_step) {
    CUEMBED_UNROLL
    for (int p = 0; p < P; ++p) {
      const auto factors = bit_cast<vec<float, 8>>(read<8>(queries + p * query_step));
      CUEMBED_UNROLL
      for (int n = 0; n < 8 * R; ++n) {
        this->dots[p][n % R] = fmaf(values[n % R][n / R], factors[n / R], this->dots[p][n % R]);
      }
    }
  }

  template <int N>
  __device__ __forceinline__ static vec<std::uint32_t, N> read(const std::uint8_t* address) {
    return load<N>(reinterpret_cast<const std::uint32_t*>(address));
  }
};

/// For a table and queries of one 16-bit type. The queries are the A operand of `mma`, and the rows
/// the B operand, which leaves 8 rows of a query in one thread.
template <class T, int P>
struct TensorProducts : TileSums<8, P> {
  using Base = TileSums<8, P>;

  __device__ __forceinline__ void add(const Search& search, const StageLayout& layout,
                                      const StagedChunk& chunk) {
    add_dots(layout, chunk);
    if (!search.is_cosine) return;
    const auto* const own = reinterpret_cast<const T*>(chunk.rows + lane_id() * layout.row_pitch());
#pragma unroll 2
    for (int column = 0; column < chunk.columns; column += 8) {
      const vec<float, 8> values = cast<float>(load<8>(own + column));
      CUEMBED_UNROLL
      for (int i = 0; i < 8; ++i) this->squares[0] = fmaf(values[i], values[i], this->squares[0]);
    }
  }

  /// Until this call, each lane has the squares of the slot with its number.
  __device__ __forceinline__ void gather_squares() {
    const float own = this->squares[0];
    CUEMBED_UNROLL
    for (int i = 0; i < 8; ++i) {
      this->squares[i] = __shfl_sync(all_lanes, own, Base::row_lane() + i * Base::row_lanes);
    }
  }

 private:
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  using Fragments = std::uint32_t[4];

  __device__ __forceinline__ void add_dots(const StageLayout& layout, const StagedChunk& chunk) {
    // Each lane names a row of one of the four 8 x 8 matrices that a load takes.
    const int lane = lane_id();
    const int slot = lane / 16 * 8 + lane % 8 / 2 + lane % 2 * 4;
    const std::uint32_t rows =
        shared_address(chunk.rows) + slot * layout.row_pitch() + lane / 8 % 2 * 16;
    const std::uint32_t queries = shared_address(chunk.queries) +
                                  min(lane % 16, layout.query_rows - 1) * layout.query_pitch() +
                                  lane / 16 * 16;
#pragma unroll 2
    for (int at = 0; at < chunk.columns * 2; at += 32) {
      Fragments b[2];
      load_fragments(b[0], rows + at);
      load_fragments(b[1], rows + 16 * layout.row_pitch() + at);
      CUEMBED_UNROLL
      for (int p = 0; p < P; p += 2) {
        Fragments a;
        load_fragments(a, queries + 8 * p * layout.query_pitch() + at);
        CUEMBED_UNROLL
        for (int i = 0; i < 8; i += 2) {
          multiply(&this->dots[p][i], &this->dots[p + 1][i], a, &b[i / 4][i % 4]);
        }
      }
    }
  }

  __device__ __forceinline__ static void load_fragments(Fragments& to, std::uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  }

  __device__ __forceinline__ static void multiply(float* upper, float* lower, const Fragments& a,
                                                  const std::uint32_t* b) {
    if constexpr (std::is_same_v<T, float16>) {
      asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
          "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
          : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
    } else {
      asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
          "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
          : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
    }
  }
#else
  /// Code that is compiled for a GPU before Ampere has no such `mma`.
  __device__ __forceinline__ void add_dots(const StageLayout& layout, const StagedChunk& chunk) {
    for (int column = 0; column < chunk.columns; ++column) {
      const auto number = [&](const std::uint8_t* row) {
        return cast<float>(reinterpret_cast<const T*>(row)[column]);
      };
      CUEMBED_UNROLL
      for (int n = 0; n < 8 * P; ++n) {
        const int slot = Base::row_lane() + n % 8 * Base::row_lanes;
        const int query = min(Base::query_lane() + n / 8 * 8, layout.query_rows - 1);
        float& dot = this->dots[n / 8][n % 8];
        dot = fmaf(number(chunk.rows + slot * layout.row_pitch()),
                   number(chunk.queries + query * layout.query_pitch()), dot);
      }
    }
  }
#endif
};

}  // namespace cuembed::detail::cuda

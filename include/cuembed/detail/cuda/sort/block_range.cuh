// How the sort shares an array out. Each block has a contiguous range of positions, and walks it in
// tiles. Within a tile, each lane holds spans of 8 positions, striped across its warp.
#pragma once

#include "cuembed/detail/cuda/runtime/warp.cuh"

namespace cuembed::detail::cuda {

inline constexpr int span_length = 8;
inline constexpr int warp_span = span_length * warp_lanes;

template <class T>
using SpanOf = vec<T, span_length>;

/// A lane's 8 positions out of its warp's 256: `first`, `first + 32` and so on. `left` counts the
/// positions from `first` to the end of the data.
struct LaneSpan {
  std::uint32_t first;
  int left;

  __device__ bool has(int j) const { return j * warp_lanes < left; }
  __device__ bool warp_has_any() const { return left + lane_id() > 0; }

  /// The positions themselves, with -1 for those past the end.
  __device__ SpanOf<std::int32_t> positions() const {
    SpanOf<std::int32_t> at;
    CUEMBED_UNROLL
    for (int j = 0; j < span_length; ++j) at[j] = has(j) ? first + j * warp_lanes : ~0U;
    return at;
  }

  __device__ SpanOf<std::uint32_t> with_ones_past_end(SpanOf<std::uint32_t> words) const {
    CUEMBED_UNROLL
    for (int j = 0; j < span_length; ++j) words[j] = has(j) ? words[j] : ~0U;
    return words;
  }

  template <class T>
  __device__ __forceinline__ SpanOf<T> load(const T* array, T past_end = {}) const {
    const T* const own = array + first;
    SpanOf<T> values;
    CUEMBED_UNROLL
    for (int j = 0; j < span_length; ++j) values[j] = has(j) ? own[j * warp_lanes] : past_end;
    return values;
  }

  __device__ __forceinline__ SpanOf<std::int64_t> load(InIntegers array) const {
    if (array.is_64_bit) return load(static_cast<const std::int64_t*>(array.data));
    return cast<std::int64_t>(load(static_cast<const std::int32_t*>(array.data)));
  }

  template <class T>
  __device__ __forceinline__ void store(T* array, const SpanOf<T>& values) const {
    T* const own = array + first;
    CUEMBED_UNROLL
    for (int j = 0; j < span_length; ++j) {
      if (has(j)) own[j * warp_lanes] = values[j];
    }
  }

  __device__ __forceinline__ void store(OutIntegers array,
                                        const SpanOf<std::int64_t>& values) const {
    if (array.is_64_bit) return store(static_cast<std::int64_t*>(array.data), values);
    store(static_cast<std::int32_t*>(array.data), cast<std::int32_t>(values));
  }
};

/// The positions that this block works on, a tile at a time. It starts at a multiple of 32.
struct BlockRange {
  /// `count` is the positions of the whole grid, and `length` those of a full range. The last
  /// ranges may be shorter, or empty.
  std::uint32_t count;
  std::uint32_t length;
  std::uint32_t begin;
  std::uint32_t end;

  CUEMBED_HD static std::uint32_t length_for(std::uint32_t count, std::uint32_t blocks) {
    return round_up<std::uint32_t>(ceil_div(count, blocks), warp_span);
  }

  __device__ explicit BlockRange(std::uint32_t positions)
      : count(positions),
        length(length_for(count, gridDim.x)),
        begin(length * blockIdx.x),
        end(max(min(begin + length, count), begin)) {}

  __device__ static std::uint32_t tile_length() { return blockDim.x * span_length; }

  __device__ LaneSpan span(std::uint32_t tile_start) const {
    const std::uint32_t first = tile_start + warp_id() * warp_span + lane_id();
    return {first, static_cast<int>(end - first)};
  }

  /// Prefetches this block's range of an array into the L2 cache, which is safe before earlier
  /// kernels have ended.
  __device__ void prefetch(InIntegers array) const {
    constexpr int most_bytes = 128 << 10;
    const int size = array.is_64_bit ? 8 : 4;
    const char* const first = static_cast<const char*>(array.data) + std::size_t{begin} * size;
    const unsigned bytes = min(end - begin, most_bytes / size) * size;
    for (unsigned at = threadIdx.x * line_bytes; at < bytes; at += blockDim.x * line_bytes) {
      prefetch_line(first + at);
    }
  }

  /// Calls `f(span)` in the warps that have positions.
  template <class F>
  __device__ __forceinline__ void for_each_span(const F& f) const {
    for (std::uint32_t start = begin; span(start).warp_has_any(); start += tile_length()) {
      f(span(start));
    }
  }
};

struct Scanned {
  std::uint32_t before;
  std::uint32_t total;

  /// The same, for values that follow others whose sum is `earlier`.
  __device__ Scanned after(std::uint32_t earlier) const {
    return {earlier + before, earlier + total};
  }
};

/// The exclusive prefix sum over the block's threads, and their total. It is a block barrier too.
__device__ inline Scanned scan_block(std::uint32_t value) {
  __shared__ std::uint32_t warp_sums[warp_lanes];
  const std::uint32_t through = scan_lanes(value);
  __syncthreads();
  if (lane_id() == warp_lanes - 1) warp_sums[warp_id()] = through;
  __syncthreads();
  const std::uint32_t of_warp = lane_id() * warp_lanes < blockDim.x ? warp_sums[lane_id()] : 0;
  return {sum_of_lanes(lane_id() < warp_id() ? of_warp : 0) + through - value,
          sum_of_lanes(of_warp)};
}

}  // namespace cuembed::detail::cuda

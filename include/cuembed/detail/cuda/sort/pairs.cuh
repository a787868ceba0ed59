// How a pass of the radix sort reads its key-value pairs.
#pragma once

#include "cuembed/detail/cuda/sort/block_range.cuh"

namespace cuembed::detail::cuda {

using LaneKeys = SpanOf<std::uint32_t>;

struct Pairs {
  std::uint32_t* keys;
  std::uint32_t* values;
};

/// Two functions that give the keys and the values of a `LaneSpan`. Keys past the end must be all
/// ones, so that they sort last.
template <class Keys, class Values>
struct PairSource {
  Keys keys;
  Values values;
};

template <class Keys, class Values>
__device__ __forceinline__ PairSource<Keys, Values> pair_source(Keys keys, Values values) {
  return {keys, values};
}

/// Calls `f(s)` for each span s, with the arrays rotated so that element 0 is that span's:
/// registers cannot be indexed in a rolled loop. The loop stays rolled because a launch prefetches
/// only the start of a kernel's code, and fetching more would cost more than unrolling gains.
template <int spans, class F, class... Arrays>
__device__ __forceinline__ void for_each_rotated(const F& f, Arrays&... arrays) {
  const auto rotate = [](auto& array) {
    const auto front = array[0];
    CUEMBED_UNROLL
    for (int s = 1; s < spans; ++s) array[s - 1] = array[s];
    array[spans - 1] = front;
  };
#pragma unroll 1
  for (int s = 0; s < spans; ++s) {
    f(s);
    (rotate(arrays), ...);
  }
}

/// The input of a pass: the caller's pairs in the first pass, and after that the previous pass's
/// output.
template <class First, class Later>
struct PassSource {
  const First& first;
  Later later;
  bool is_first;

  template <int spans, class SpanAt>
  __device__ __forceinline__ void read_keys(LaneKeys (&keys)[spans], const SpanAt& span_at) const {
    read(keys, span_at, first.keys, later.keys);
  }

  template <int spans, class SpanAt>
  __device__ __forceinline__ void read_values(LaneKeys (&values)[spans],
                                              const SpanAt& span_at) const {
    read(values, span_at, first.values, later.values);
  }

 private:
  template <int spans, class SpanAt, class ReadFirst, class ReadLater>
  __device__ __forceinline__ void read(LaneKeys (&words)[spans], const SpanAt& span_at,
                                       const ReadFirst& read_first,
                                       const ReadLater& read_later) const {
    if (!is_first) {
      CUEMBED_UNROLL
      for (int s = 0; s < spans; ++s) words[s] = read_later(span_at(s));
      return;
    }
    CUEMBED_UNROLL
    for (int s = 0; s < spans; ++s) words[s] = LaneKeys::filled(~0U);
    for_each_rotated<spans>(
        [&](int s) {
          if (span_at(s).warp_has_any()) words[0] = read_first(span_at(s));
        },
        words);
  }
};

template <class First, class Later>
__device__ __forceinline__ PassSource<First, Later> pass_source(int pass, const First& first,
                                                                Later later) {
  return {first, later, pass == 0};
}

/// The sorted keys of a block's range, and the one key after it. They lie in shared memory after a
/// cluster's sort, and in global memory after a grid's.
struct SortedKeys {
  const std::uint32_t* first;
  int stride;
  /// Whether this launch runs the phase after the sort.
  bool are_ready;

  /// `begin` is the position of the first of them.
  __device__ __forceinline__ LaneKeys load(std::uint32_t begin, LaneSpan span,
                                           std::uint32_t past_end) const {
    const std::uint32_t* const own = first + std::size_t{span.first - begin} * stride;
    LaneKeys keys;
    CUEMBED_UNROLL
    for (int j = 0; j < span_length; ++j)
      keys[j] = span.has(j) ? own[j * warp_lanes * stride] : past_end;
    return keys;
  }
};

}  // namespace cuembed::detail::cuda

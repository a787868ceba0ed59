// Where a pass of the radix sort finds its pairs.
#pragma once

#include "cuembed/detail/cuda/sort/stretch.cuh"

namespace cuembed::detail::cuda {

using LaneKeys = SpanOf<std::uint32_t>;

struct Pairs {
  std::uint32_t* keys;
  std::uint32_t* values;
};

/// Pairs as two functions of a span. Keys past the end are all ones, so that they are ordered last.
template <class Keys, class Values>
struct PairSource {
  Keys keys;
  Values values;
};

template <class Keys, class Values>
__device__ __forceinline__ PairSource<Keys, Values> pair_source(Keys keys, Values values) {
  return {keys, values};
}

/// Calls `f(s)` for each of the spans with that span's elements at the front of the arrays, since
/// registers cannot be indexed. Unrolled code would be faster once fetched, but a launch fetches
/// only the start of a kernel ahead, and the rest then costs more than that gains.
template <int spans, class F, class... Arrays>
__device__ __forceinline__ void for_each_in_front(const F& f, Arrays&... arrays) {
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

/// What a pass reads: the caller's pairs in the first, and after that the last pass's.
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
    for_each_in_front<spans>(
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

/// A block's stretch of the sorted keys and the key after it, in whichever memory is nearest.
struct SortedKeys {
  const std::uint32_t* first;
  int stride;
  /// Whether this launch runs the phase after the sort.
  bool are_ready;

  __device__ __forceinline__ LaneKeys load(const Stretch& stretch, LaneSpan span,
                                           std::uint32_t past_end) const {
    const std::uint32_t* const own = first + std::size_t{span.first - stretch.begin} * stride;
    LaneKeys keys;
    CUEMBED_UNROLL
    for (int j = 0; j < span_length; ++j)
      keys[j] = span.has(j) ? own[j * warp_lanes * stride] : past_end;
    return keys;
  }
};

}  // namespace cuembed::detail::cuda

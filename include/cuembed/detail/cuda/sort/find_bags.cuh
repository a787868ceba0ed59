// Finds the bag of each position of the indices, in any of the three layouts.
#pragma once

#include "cuembed/detail/base/divisor.hpp"
#include "cuembed/detail/cuda/sort/block_range.cuh"

namespace cuembed::detail::cuda {

/// All lanes of a warp call it together. A position that is in no bag, or past the span's end, gets
/// -1.
class BagFinder {
 public:
  CUEMBED_HD explicit BagFinder(std::int64_t hotness) : hotness_(hotness) {}

  __device__ __forceinline__ SpanOf<std::int32_t> operator()(const Lookups& lookups,
                                                             LaneSpan span) const {
    SpanOf<std::int32_t> bags;
    if (lookups.layout == Layout::fixed) {
      bags = cast<std::int32_t>(of_fixed(span));
    } else if (lookups.layout == Layout::coo) {
      const SpanOf<std::int64_t> ids = span.load(lookups.offsets_or_ids);
      CUEMBED_UNROLL
      for (int j = 0; j < span_length; ++j) bags[j] = lookups.in_batch(ids[j]) ? ids[j] : -1;
    } else {
      bags = search_offsets(lookups, span);
    }
    CUEMBED_UNROLL
    for (int j = 0; j < span_length; ++j) bags[j] = span.has(j) ? bags[j] : -1;
    return bags;
  }

  /// The bags in the fixed layout. Positions past the span's end get meaningless ones.
  __device__ __forceinline__ SpanOf<std::uint32_t> of_fixed(LaneSpan span) const {
    SpanOf<std::uint32_t> bags;
    CUEMBED_UNROLL
    for (int j = 0; j < span_length; ++j) bags[j] = hotness_.divide(span.first + j * warp_lanes);
    return bags;
  }

 private:
  /// A binary search of the CSR offsets. The warp first finds the range of bags that its positions
  /// lie in. Each lane then searches that range for all its positions at once, so that their loads
  /// overlap.
  __device__ __forceinline__ static SpanOf<std::int32_t> search_offsets(const Lookups& lookups,
                                                                        LaneSpan span) {
    const std::int64_t warp_first = span.first - lane_id();
    const auto last = static_cast<std::uint32_t>(lookups.last_stored_offset());
    const std::uint32_t low =
        first_where(last, [&](auto bag) { return lookups.offsets_or_ids[bag + 1] > warp_first; });
    // Lane l looks 2^l bags ahead.
    const std::uint32_t ahead = low + (1U << lane_id());
    const int steps = __ffs(__ballot_sync(
        all_lanes, ahead > last || lookups.offsets_or_ids[ahead] >= warp_first + warp_span));

    auto bags = SpanOf<std::int32_t>::filled(low);
    const SpanOf<std::int32_t> positions = span.positions();
    for (int step = steps - 2; step >= 0; --step) {
      SpanOf<std::int32_t> probes;
      CUEMBED_UNROLL
      for (int j = 0; j < span_length; ++j) probes[j] = min(bags[j] + (1U << step), last);
      const auto starts = gather(lookups.offsets_or_ids, probes);
      CUEMBED_UNROLL
      for (int j = 0; j < span_length; ++j)
        bags[j] = starts[j] <= positions[j] ? probes[j] : bags[j];
    }
    const std::int32_t first_offset = lookups.offset(0);
    CUEMBED_UNROLL
    for (int j = 0; j < span_length; ++j) {
      if (bags[j] >= lookups.batch || positions[j] < first_offset) bags[j] = -1;
    }
    return bags;
  }

  Divisor hotness_;
};

}  // namespace cuembed::detail::cuda

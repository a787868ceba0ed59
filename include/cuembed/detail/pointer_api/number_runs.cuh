// The pointer-style `ComputeCompressedGradIndices`: numbers the runs of equal, sorted indices.
#pragma once

#include "cuembed/detail/cuda/sort/phases.cuh"
#include "cuembed/detail/pointer_api/arguments.hpp"

namespace cuembed::detail::pointer_api {

/// A prefix sum, in two phases, over the flags "this index differs from the one before it".
struct NumberRuns {
  InIntegers indices;
  OutIntegers numbers;
  std::int32_t count;
  std::uint32_t* block_changes;

  static int phase_count() { return 2; }
  static std::size_t shared_bytes(const cuda::PhasePlan& /*plan*/) { return 0; }

  __device__ void prefetch() const { cuda::BlockRange(count).prefetch(indices); }

  template <class Phases>
  __device__ __forceinline__ void operator()(Phases& phases) const {
    const cuda::BlockRange range(count);
    if (phases.next()) {
      std::uint32_t changes = 0;
      range.for_each_span([&](cuda::LaneSpan span) { changes += __popc(changes_in(span)); });
      changes = cuda::scan_block(changes).total;
      if (threadIdx.x == 0) block_changes[blockIdx.x] = changes;
    }
    if (phases.next_without_wait()) {
      unsigned changes = changes_in(range.span(range.begin));
      phases.await_other_blocks();
      std::uint32_t before =
          cuda::scan_block(threadIdx.x < blockIdx.x ? block_changes[threadIdx.x] : 0).total;
      for (std::uint32_t start = range.begin; start < range.end;) {
        before += number_tile(range.span(start), changes, before);
        start += cuda::BlockRange::tile_length();
        changes = changes_in(range.span(start));
      }
    }
  }

 private:
  /// Returns a mask whose bit j says that the span's index j differs from the one before it.
  __device__ __forceinline__ unsigned changes_in(cuda::LaneSpan span) const {
    const auto compare = [&](const auto* array) {
      unsigned changes = 0;
      CUEMBED_UNROLL
      for (int j = 0; j < cuda::span_length; ++j) {
        // Positions past the end compare the first index with itself, so no load needs a branch.
        const std::uint32_t at = span.has(j) ? span.first + j * cuda::warp_lanes : 0;
        changes |= (array[at] != array[max(at, 1U) - 1] ? 1U : 0U) << j;
      }
      return changes;
    };
    return indices.is_64_bit ? compare(static_cast<const std::int64_t*>(indices.data))
                             : compare(static_cast<const std::int32_t*>(indices.data));
  }

  /// Writes a tile's run numbers, and returns how many changes it has.
  __device__ __forceinline__ std::uint32_t number_tile(cuda::LaneSpan span, unsigned changes,
                                                       std::uint32_t before) const {
    const cuda::Scanned tile = cuda::scan_block(__popc(changes));
    before += __shfl_sync(cuda::all_lanes, tile.before, 0);
    cuda::SpanOf<std::int64_t> own;
    CUEMBED_UNROLL
    for (int j = 0; j < cuda::span_length; ++j) {
      const unsigned lanes = __ballot_sync(cuda::all_lanes, (changes >> j) & 1U);
      own[j] = before + __popc(lanes & (cuda::lanes_below() * 2 + 1));
      before += __popc(lanes);
    }
    span.store(numbers, own);
    return tile.total;
  }
};

// A template, so that only its callers compile the kernel.
template <class Job = NumberRuns>
void number_runs(InIntegers indices, int count, OutIntegers numbers, Work work,
                 cudaStream_t stream) {
  constexpr Operation operation = Operation::transpose;
  check_count(operation, "nnz", count);
  Arena arena(work.data);
  const Job job{indices, numbers, count, arena.take<std::uint32_t>(cuda::phase_max_blocks)};
  if (!work.query_or_check(arena) || count == 0) return;
  require(indices && numbers, operation, "indices or remapped_indices is null");
  cuda::CudaContext context(stream, {}, {{}, operation});
  launch_phases(context, job, count);
}

}  // namespace cuembed::detail::pointer_api

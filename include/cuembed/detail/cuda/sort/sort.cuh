// A stable radix sort of 32-bit pairs, on only the bits needed.
#pragma once

#include "cuembed/detail/cuda/sort/in_cluster.cuh"
#include "cuembed/detail/cuda/sort/in_grid.cuh"

namespace cuembed::detail::cuda {

/// The phases of `sort_pairs`, with the one that it opens.
inline int sort_phases(int key_bits) { return 2 * Passes(key_bits).count + 2; }

/// Sorts the pairs of a `PairSource` into `out`. Keys may differ only in their low
/// `key_bits`. A span may be asked for twice, and what the source reads of `out` and `scratch`
/// must be in `pairs_before(0, ...)`.
///
/// It opens the next phase, which sees only the block's own stretch of `out`.
template <class Phases, class Source>
__device__ __forceinline__ SortedKeys sort_pairs(Phases& phases, const Stretch& stretch,
                                                 int key_bits, const SortScratch& scratch,
                                                 Pairs out, const Source& source) {
  return run_passes(phases, stretch, Passes(key_bits), scratch, out, source);
}

/// What the jobs that call `sort_pairs` share.
struct SortJob {
  static std::size_t shared_bytes(const PhasePlan& plan) {
    const bool has_inbox = plan.team == Team::cluster && plan.blocks > 1;
    return SortMemory::bytes(plan) + (has_inbox ? SortInbox::bytes(plan) : 0);
  }
};

}  // namespace cuembed::detail::cuda

// A stable radix sort of 32-bit key-value pairs, least significant digit first, on only the bits
// needed. It is a device function, for a job of phases.cuh to call. tile.cuh sorts one tile;
// in_cluster.cuh and in_grid.cuh move the pairs between blocks.
#pragma once

#include "cuembed/detail/cuda/sort/in_cluster.cuh"
#include "cuembed/detail/cuda/sort/in_grid.cuh"

namespace cuembed::detail::cuda {

/// The number of phases that `sort_pairs` takes, including the one that it begins for its caller.
inline int sort_phases(int key_bits) { return 2 * Passes(key_bits).count + 2; }

/// Sorts the pairs of a `PairSource` into `out`. Keys may differ only in their low `key_bits`. The
/// source may be asked for a span twice. Of `out` and `scratch`, it may read only the arrays that
/// `pairs_before(0, ...)` names, since the first pass overwrites the others.
///
/// It returns within a new phase, in which a block sees only its own range of `out`.
template <class Phases, class Source>
__device__ __forceinline__ SortedKeys sort_pairs(Phases& phases, const BlockRange& range,
                                                 int key_bits, const SortScratch& scratch,
                                                 Pairs out, const Source& source) {
  return run_passes(phases, range, Passes(key_bits), scratch, out, source);
}

/// The base of the jobs that call `sort_pairs`.
struct SortJob {
  static std::size_t shared_bytes(const PhasePlan& plan) {
    const bool has_exchange = plan.sync == GridSync::cluster && plan.blocks > 1;
    return SortMemory::bytes(plan.threads, plan.lane_items) +
           (has_exchange ? ClusterExchange::bytes(plan) : 0);
  }
};

}  // namespace cuembed::detail::cuda

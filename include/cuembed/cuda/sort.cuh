// A stable radix sort of 32-bit pairs on only the bits needed, in one cooperative launch.
//
// Each block keeps one stretch of the input. A pass has two phases, with a grid barrier between
// them: blocks count their digits, then scatter tile by tile, staged in shared memory so that equal
// digits leave together. No state outlives a phase but in global memory, so a device without
// cooperative launches runs the phases as launches of their own, with the same result.
#pragma once

#include <cooperative_groups.h>

#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "cuembed/cuda/context.cuh"
#include "cuembed/cuda/scratch.hpp"
#include "cuembed/cuda/warp.cuh"

namespace cuembed::detail::cuda {

inline constexpr int sort_threads = 1024;
inline constexpr int sort_warps = sort_threads / warp_lanes;
inline constexpr int sort_lane_keys = 8;
inline constexpr int sort_tile = sort_threads * sort_lane_keys;
inline constexpr int sort_digits = 1 << sort_digit_bits;

using SortScan = cub::BlockScan<std::uint32_t, sort_threads, cub::BLOCK_SCAN_WARP_SCANS>;
using LaneKeys = vec<std::uint32_t, sort_lane_keys>;
using KeyPositions = vec<std::int32_t, sort_lane_keys>;

struct SortMemory {
  uint2 staged[sort_tile];
  std::uint16_t ranks[sort_warps][sort_digits + 2];  // padded against bank conflicts in the scan
  std::uint32_t totals[sort_digits];
  std::uint32_t shifts[sort_digits];
  SortScan::TempStorage scan;
};

__device__ inline SortMemory& sort_memory() {
  extern __shared__ uint4 sort_shared[];
  return *reinterpret_cast<SortMemory*>(sort_shared);
}

struct Scanned {
  std::uint32_t before;
  std::uint32_t total;
};

/// A prefix sum over the block's threads. It is a barrier too.
__device__ inline Scanned scan_block(std::uint32_t value) {
  Scanned result{};
  SortScan(sort_memory().scan).ExclusiveSum(value, result.before, result.total);
  __syncthreads();
  return result;
}

/// Steps through a kernel's phases: all of them, with barriers between, or only one.
class Phases {
 public:
  static constexpr int all = -1;

  __device__ explicit Phases(int only) : only_(only) {}

  /// Whether this launch runs the next phase.
  __device__ bool next() {
    const int phase = next_++;
    if (only_ != all) return phase == only_;
    if (phase > 0) gridDim.x == 1 ? __syncthreads() : cooperative_groups::this_grid().sync();
    return true;
  }

  /// Whether this launch runs the next phase, for work that precedes it without a grid barrier.
  __device__ bool shares_next() const { return only_ == all || only_ == next_; }

 private:
  int only_;
  int next_ = 0;
};

/// The positions that this block works on. It starts at a multiple of 32.
struct Stretch {
  std::uint32_t begin;
  std::uint32_t end;

  __device__ explicit Stretch(std::uint32_t count) {
    const std::uint32_t length = round_up<std::uint32_t>(ceil_div(count, gridDim.x), warp_lanes);
    begin = length * blockIdx.x;
    end = max(min(begin + length, count), begin);
  }

  /// Calls `f(positions, rounds, size)` for each tile. A warp holds consecutive positions, 32 in
  /// each of `rounds` rounds; those past the end are -1.
  template <class F>
  __device__ __forceinline__ void for_each_tile(const F& f) const {
    for (std::uint32_t first = begin; first < end; first += sort_tile) {
      const auto size = static_cast<int>(min(end - first, std::uint32_t{sort_tile}));
      const int rounds = ceil_div(size, sort_threads);
      KeyPositions positions;
      CUEMBED_UNROLL
      for (int j = 0; j < sort_lane_keys; ++j) {
        const int i = (warp_id() * rounds + j) * warp_lanes + lane_id();
        positions[j] = j < rounds && i < size ? static_cast<std::int32_t>(first + i) : -1;
      }
      f(positions, rounds, size);
    }
  }
};

/// Pairs in memory. Any input of the sort has `keys` and `values` like these; its `keys` is told
/// whether this is the first reading.
struct Pairs {
  std::uint32_t* key_array;
  std::uint32_t* value_array;

  __device__ LaneKeys keys(const KeyPositions& at, bool /*is_first*/) const {
    return gather_typed<std::uint32_t, std::uint32_t>(key_array, at);
  }
  __device__ LaneKeys values(const KeyPositions& at) const {
    return gather_typed<std::uint32_t, std::uint32_t>(value_array, at);
  }
};

struct Digit {
  int shift;
  int bits;

  __device__ std::uint32_t of(std::uint32_t key) const {
    return (key >> shift) & ((1U << bits) - 1U);
  }
};

CUEMBED_HD constexpr int sort_passes(int key_bits) {
  return key_bits > 0 ? ceil_div(key_bits, sort_digit_bits) : 1;
}

template <class Input>
__device__ __forceinline__ void count_digits(const Input& input, const Stretch& stretch,
                                             Digit digit, std::uint32_t* digit_counts) {
  SortMemory& memory = sort_memory();
  if (threadIdx.x < sort_digits) memory.totals[threadIdx.x] = 0;
  __syncthreads();
  stretch.for_each_tile([&](const KeyPositions& positions, int /*rounds*/, int /*size*/) {
    const LaneKeys keys = input.keys(positions, true);
    CUEMBED_UNROLL
    for (int j = 0; j < sort_lane_keys; ++j) {
      if (positions[j] >= 0) atomicAdd(&memory.totals[digit.of(keys[j])], 1U);
    }
  });
  __syncthreads();
  if (threadIdx.x < sort_digits) {
    digit_counts[blockIdx.x * sort_digits + threadIdx.x] = memory.totals[threadIdx.x];
  }
}

// In the scans, four neighbouring threads share a digit.
inline constexpr int digit_sharers = sort_threads / sort_digits;
__device__ inline int own_digit() { return static_cast<int>(threadIdx.x) / digit_sharers; }
__device__ inline int own_share() { return static_cast<int>(threadIdx.x) % digit_sharers; }

__device__ inline std::uint32_t sum_of_sharers(std::uint32_t value) {
  CUEMBED_UNROLL
  for (int distance = 1; distance < digit_sharers; distance *= 2) {
    value += __shfl_xor_sync(all_lanes, value, distance);
  }
  return value;
}

/// Where this block's first key with `own_digit()` goes, from every block's counts.
__device__ inline std::uint32_t first_destination(const std::uint32_t* digit_counts, Digit digit) {
  using Four = vec<std::uint32_t, 4>;
  constexpr int row_threads = sort_digits / 4;
  constexpr int readers = sort_threads / row_threads;
  const int column = static_cast<int>(threadIdx.x) % row_threads * 4;
  const int reader = static_cast<int>(threadIdx.x) / row_threads;
  Four all{};
  Four earlier{};
  if (column < 1 << digit.bits) {
#pragma unroll 3
    for (unsigned block = reader; block < gridDim.x; block += readers) {
      const Four counts = load<4>(digit_counts + block * sort_digits + column);
      all = all + counts;
      if (block < blockIdx.x) earlier = earlier + counts;
    }
  }
  constexpr int pitch = sort_digits + 8;
  auto* const partial = reinterpret_cast<std::uint32_t*>(sort_memory().staged);
  store(partial + reader * pitch + column, all);
  store(partial + (readers + reader) * pitch + column, earlier);
  __syncthreads();
  std::uint32_t total = 0;
  std::uint32_t before = 0;
  CUEMBED_UNROLL
  for (int r = 0; r < readers; r += digit_sharers) {
    total += partial[(r + own_share()) * pitch + own_digit()];
    before += partial[(readers + r + own_share()) * pitch + own_digit()];
  }
  const std::uint32_t smaller_digits = scan_block(total).before;
  return __shfl_sync(all_lanes, smaller_digits, 0, digit_sharers) + sum_of_sharers(before);
}

/// The lanes whose digit equals this lane's.
__device__ __forceinline__ unsigned lanes_with_same(std::uint32_t digit) {
  unsigned same = all_lanes;
  CUEMBED_UNROLL
  for (int bit = 0; bit < sort_digit_bits; ++bit) {
    const bool is_set = ((digit >> bit) & 1U) != 0;
    const unsigned set = __ballot_sync(all_lanes, is_set);
    same &= is_set ? set : ~set;
  }
  return same;
}

/// Each key's rank among those of its warp with the same digit. Leaves the warp's counts in
/// `ranks`.
__device__ __forceinline__ LaneKeys rank_in_warp(const LaneKeys& keys, int rounds, Digit digit) {
  std::uint16_t* const counts = sort_memory().ranks[warp_id()];
  CUEMBED_UNROLL
  for (int i = 0; i < sort_digits / 2; i += warp_lanes) {
    reinterpret_cast<std::uint32_t*>(counts)[i + lane_id()] = 0;
  }
  LaneKeys ranks{};
  CUEMBED_UNROLL
  for (int j = 0; j < sort_lane_keys; ++j) {
    if (j >= rounds) break;
    const std::uint32_t own = digit.of(keys[j]);
    const unsigned same = lanes_with_same(own);
    __syncwarp();
    ranks[j] = counts[own] + __popc(same & lanes_below());
    __syncwarp();
    if ((same >> lane_id()) == 1) counts[own] = static_cast<std::uint16_t>(ranks[j] + 1);
  }
  return ranks;
}

/// Turns the warps' counts into their first places in the staged tile, sets the shift from there to
/// the output for each digit, and returns the tile's count of `own_digit()`.
__device__ __forceinline__ std::uint32_t place_digits(std::uint32_t destination) {
  constexpr int share = sort_warps / digit_sharers;
  SortMemory& memory = sort_memory();
  vec<std::uint32_t, share> counts;
  CUEMBED_UNROLL
  for (int i = 0; i < share; ++i) counts[i] = memory.ranks[own_share() * share + i][own_digit()];
  const std::uint32_t own = sum(counts);
  std::uint32_t place = 0;
  SortScan(memory.scan).ExclusiveSum(own, place);
  if (own_share() == 0) memory.shifts[own_digit()] = destination - place;
  CUEMBED_UNROLL
  for (int i = 0; i < share; ++i) {
    memory.ranks[own_share() * share + i][own_digit()] = static_cast<std::uint16_t>(place);
    place += counts[i];
  }
  return sum_of_sharers(own);
}

template <class Input>
__device__ __forceinline__ void scatter_pairs(const Input& input, const Stretch& stretch,
                                              Digit digit, const std::uint32_t* digit_counts,
                                              Pairs out) {
  SortMemory& memory = sort_memory();
  std::uint32_t destination = first_destination(digit_counts, digit);
  stretch.for_each_tile([&](const KeyPositions& positions, int rounds, int size) {
    LaneKeys keys = input.keys(positions, false);
    const LaneKeys values = input.values(positions);
    // Places past the end take the last digit, so they are staged last and never written.
    CUEMBED_UNROLL
    for (int j = 0; j < sort_lane_keys; ++j) keys[j] = positions[j] >= 0 ? keys[j] : ~0U;
    const LaneKeys ranks = rank_in_warp(keys, rounds, digit);
    __syncthreads();
    destination += place_digits(destination);
    __syncthreads();
    CUEMBED_UNROLL
    for (int j = 0; j < sort_lane_keys; ++j) {
      if (j >= rounds) break;
      memory.staged[memory.ranks[warp_id()][digit.of(keys[j])] + ranks[j]] = {keys[j], values[j]};
    }
    __syncthreads();
#pragma unroll 4
    for (int i = static_cast<int>(threadIdx.x); i < size; i += sort_threads) {
      const uint2 pair = memory.staged[i];
      const std::uint32_t to = memory.shifts[digit.of(pair.x)] + i;
      out.key_array[to] = pair.x;
      out.value_array[to] = pair.y;
    }
  });
}

/// The job's own input in the first pass, and the pass before's output in the others.
template <class Input>
struct PassInput {
  const Input& original;
  Pairs previous;
  bool is_first_pass;

  __device__ __forceinline__ LaneKeys keys(const KeyPositions& at, bool is_first) const {
    return is_first_pass ? original.keys(at, is_first) : previous.keys(at, is_first);
  }
  __device__ __forceinline__ LaneKeys values(const KeyPositions& at) const {
    return is_first_pass ? original.values(at) : previous.values(at);
  }
};

/// Sorts `input` into `out`, in `2 * sort_passes(key_bits)` phases.
template <class Input>
__device__ __forceinline__ void sort_pairs(Phases& phases, const Input& input, std::uint32_t count,
                                           int key_bits, const SortScratch& scratch, Pairs out) {
  const Stretch stretch(count);
  const Pairs spare{scratch.keys, scratch.values};
  const int passes = sort_passes(key_bits);
  const int bits = ceil_div(key_bits, passes);
  for (int pass = 0; pass < passes; ++pass) {
    const Digit digit{pass * bits, bits};
    const bool lands_in_out = (passes - pass) % 2 == 1;
    const PassInput<Input> from{input, lands_in_out ? spare : out, pass == 0};
    if (phases.next()) count_digits(from, stretch, digit, scratch.digit_counts);
    if (phases.next()) {
      scatter_pairs(from, stretch, digit, scratch.digit_counts, lands_in_out ? out : spare);
    }
  }
}

template <class Job>
__global__ void __launch_bounds__(sort_threads, 1)
    phased_kernel(const __grid_constant__ Job job, int only) {
  await_earlier_kernels();
  Phases phases(only);
  job(phases);
}

/// Runs `job(phases)`, which has at most `phase_count` phases, on blocks enough for `count` keys.
template <class Job>
void launch_phases(CudaContext& context, const Job& job, std::int64_t count, int phase_count) {
  const auto kernel = phased_kernel<Job>;
  const KernelTraits traits = traits_of(reinterpret_cast<const void*>(kernel), sizeof(SortMemory));
  // One block for each multiprocessor is always resident at once.
  const std::int64_t wanted = count <= sort_tile ? 1 : count / context.tuning.sort_min_keys;
  LaunchShape shape{std::min<std::int64_t>({wanted, traits.multiprocessors, sort_max_blocks}),
                    sort_threads, sizeof(SortMemory)};
  shape.cooperative = shape.blocks > 1 && traits.may_cooperate && context.tuning.cooperative;
  if (shape.cooperative || shape.blocks == 1)
    return launch(context, kernel, shape, job, Phases::all);
  for (int phase = 0; phase < phase_count; ++phase) launch(context, kernel, shape, job, phase);
}

}  // namespace cuembed::detail::cuda

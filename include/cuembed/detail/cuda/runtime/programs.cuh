// Runs a program of engine/programs.hpp, in one launch.
#pragma once

#include <cooperative_groups.h>

#include <algorithm>

#include "cuembed/detail/cuda/runtime/row_teams.cuh"
#include "cuembed/detail/engine/programs.hpp"

namespace cuembed::detail::cuda {

struct CudaGrid {
  Reporter report;

  template <class F>
  __device__ __forceinline__ void for_each(std::int64_t count, const F& f) const {
    for (std::int64_t i = own_warp() * warp_lanes + lane_id(); i < count; i += grid_stride().step)
      f(i);
  }

  /// A warp tests several numbers with each lane, and then deals out those that have passed. So it
  /// waits for the loads of `f` once, and not for each of its turns.
  template <class Holds, class F>
  __device__ __forceinline__ void for_each_where(std::int64_t count, const Holds& holds,
                                                 const F& f) const {
    constexpr int most_turns = 8;
    const std::int64_t threads = grid_stride().step;
    const int turns = static_cast<int>(smaller<std::int64_t>(ceil_div(count, threads), most_turns));
    for (std::int64_t first = own_warp() * warp_lanes * turns; first < count;
         first += threads * turns) {
      bool has_passed[most_turns];
      CUEMBED_UNROLL
      for (int turn = 0; turn < most_turns; ++turn) {
        const std::int64_t i = first + turn * warp_lanes + lane_id();
        has_passed[turn] = turn < turns && i < count && holds(i);
      }
      // Lane t keeps the ballot of turn t.
      unsigned own_ballot = 0;
      int passed = 0;
      CUEMBED_UNROLL
      for (int turn = 0; turn < most_turns; ++turn) {
        const unsigned ballot = __ballot_sync(all_lanes, has_passed[turn]);
        if (lane_id() == turn) own_ballot = ballot;
        passed += __popc(ballot);
      }
      for (int dealt = 0; dealt < passed; dealt += warp_lanes) {
        int rank = dealt + lane_id();
        int own_turn = -1;
        unsigned lanes = 0;
        for (int turn = 0; turn < turns; ++turn) {
          const unsigned ballot = __shfl_sync(all_lanes, own_ballot, turn);
          if (own_turn >= 0) continue;
          if (rank < __popc(ballot)) {
            own_turn = turn;
            lanes = ballot;
          } else {
            rank -= __popc(ballot);
          }
        }
        if (own_turn >= 0) f(first + own_turn * warp_lanes + __fns(lanes, 0, rank + 1));
      }
    }
  }

  template <class F>
  __device__ __forceinline__ void for_each_row(std::int64_t count, std::int64_t width,
                                               const F& f) const {
    // A lane takes about eight columns.
    const int lane_bits = smaller(bit_width(static_cast<std::uint64_t>(width) / 16), 5);
    for_each(count << lane_bits, [&](std::int64_t i) {
      f(i >> lane_bits, PortableMath{}, LaneTeam{LaneGroups{lane_bits}});
    });
  }

  template <class Cursor, class Locate, class Use>
  __device__ __forceinline__ void for_each_probe(std::int64_t count, const Locate& locate,
                                                 const Use& use) const {
    const GridStride threads = grid_stride();
    for (std::int64_t i = threads.first; i < count; i += threads.step) {
      Cursor cursor;
      use(i, locate(i, cursor));
    }
  }

  template <class F>
  __device__ __forceinline__ void tally(std::int64_t count, const F& f) const {
    for_each(count, [&](std::int64_t i) { f(i, AddOne{}); });
  }

  __device__ void sync() const {
    gridDim.x == 1 ? __syncthreads() : cooperative_groups::this_grid().sync();
  }

 private:
  /// Neighboring numbers go to different blocks, so that a short loop uses all multiprocessors.
  __device__ static std::int64_t own_warp() {
    return std::int64_t{threadIdx.x / warp_lanes} * gridDim.x + blockIdx.x;
  }

  struct AddOne {
    /// The lanes that add to one counter make a single atomic.
    __device__ void operator()(std::uint32_t& counter) const {
#if __CUDA_ARCH__ >= 700
      const unsigned peers =
          __match_any_sync(__activemask(), reinterpret_cast<std::uintptr_t>(&counter));
      if (lane_id() == __ffs(peers) - 1) atomicAdd(&counter, __popc(peers));
#else
      atomicAdd(&counter, 1U);
#endif
    }
  };
};

template <class Program, int threads>
__global__ void __launch_bounds__(threads)
    program_kernel(const __grid_constant__ Program program, const Reporter report) {
  await_earlier_kernels();
  CudaGrid grid{report};
  program(grid);
}

/// One block needs no cooperative launch. It takes a small job, or any on a device without those.
template <class Program>
void run_program(CudaContext& context, std::int64_t size, const Program& program) {
  constexpr int threads = 1024;
  constexpr auto kernel = program_kernel<Program, threads>;
  LaunchShape shape{std::clamp<std::int64_t>(ceil_div(size, std::int64_t{threads}), 1,
                                             context.tuning.multiprocessors),
                    threads, 0, Start::cooperative};
  if (shape.blocks == 1 || !fits_at_once(context, kernel, shape)) shape = {1, threads};
  launch(context, kernel, shape, program, context.report);
}

template <class Program>
void run_phase(CudaContext& context, std::int64_t size, const Program& program) {
  constexpr int threads = 256;
  constexpr std::int64_t most_blocks = 1 << 20;
  launch(context, program_kernel<Program, threads>,
         {std::min(ceil_div(size, std::int64_t{threads}), most_blocks), threads}, program,
         context.report);
}

}  // namespace cuembed::detail::cuda

// The row copy engine. It splits the output's rows into pieces of up to 16 bytes, and numbers them
// all, row after row. A warp takes a contiguous range of pieces, which may be several narrow rows
// or a slice of a wide one, so no lane idles at any width. Its lanes first locate a different row
// each, and then copy the pieces together.
//
// The lanes of a warp are a template parameter, 32 or 64. Jobs are described in
// engine/row_jobs.hpp.
#pragma once

#include <algorithm>

#include "cuembed/detail/cuda/runtime/context.cuh"
#include "cuembed/detail/cuda/tuning/row_tuning.hpp"
#include "cuembed/detail/engine/row_jobs.hpp"

namespace cuembed::detail::cuda {

/// The most pieces that a lane moves. All their loads are in flight together.
CUEMBED_HD constexpr int most_lane_pieces(int piece_bytes) {
  return smaller(copy_lane_bytes / piece_bytes, copy_lane_pieces);
}

struct CopyPlan {
  /// The pieces in a row.
  Divisor pieces = Divisor(1);
  std::int16_t piece_bytes = 0;
  std::int16_t lane_pieces = 0;

  std::int64_t blocks(std::int64_t rows) const {
    return ceil_div(rows * pieces.value(), std::int64_t{copy_threads} * lane_pieces);
  }
};

template <class Job, class Out>
CopyPlan plan_copy(const Job& job, const Out& out) {
  const int columns = std::min(job.access_width(), access_width(out));
  const int bytes = std::min(columns * size_of(out.dtype), 16);
  const std::int64_t pieces = row_bytes(out) / bytes;
  // The cap keeps a warp's range within as many rows as its lanes can locate.
  const auto lane_pieces = std::min<std::int64_t>(most_lane_pieces(bytes), copy_lane_rows * pieces);
  return {Divisor(pieces), static_cast<std::int16_t>(bytes),
          static_cast<std::int16_t>(lane_pieces)};
}

struct alignas(16) LocatedRow {
  const void* source;
  void* target;
};

/// A warp's range of pieces, as one of its lanes sees it.
template <int lanes>
struct WarpCopy {
  static_assert((lanes == 32 || lanes == 64) && copy_threads % lanes == 0);

  Divisor row_pieces;
  std::uint32_t lane = threadIdx.x % lanes;
  LocatedRow* located;
  std::int64_t first_row;
  std::uint32_t rows = 0;
  /// These two count pieces from the start of the first row.
  std::uint32_t begin;
  std::uint32_t end;

  __device__ __forceinline__ WarpCopy(const CopyPlan& plan, std::uint32_t block,
                                      std::int64_t all_rows)
      : row_pieces(plan.pieces) {
    __shared__ LocatedRow of_warps[copy_threads / lanes][lanes * copy_lane_rows];
    located = of_warps[threadIdx.x / lanes];
    const std::int64_t first =
        (std::int64_t{block} * copy_threads + (threadIdx.x - lane)) * plan.lane_pieces;
    first_row = quotient(first, row_pieces);
    begin = end = static_cast<std::uint32_t>(first - first_row * row_pieces.value());
    if (first_row >= all_rows) return;
    end += smaller<std::int64_t>(all_rows * row_pieces.value() - first, lanes * plan.lane_pieces);
    rows = row_pieces.divide(end - 1) + 1;
  }

  /// Writes the source and target address of each of the warp's rows to shared memory. Returns a
  /// row with a fault, or -1.
  template <int turns, class Job, class Out>
  __device__ __forceinline__ std::int64_t locate(const Job& job, const Out& out) const {
    // Turns past the end repeat the last row, which keeps the reads free of branches.
    const auto row_of = [&](int turn) {
      return first_row + smaller(lane + turn * lanes, rows - 1);
    };
    std::int64_t keys[turns];
    CUEMBED_UNROLL
    for (int turn = 0; turn < turns; ++turn) {
      keys[turn] = job.read(row_of(turn), turn > 0 ? keys[turn - 1] : no_key);
    }
    std::int64_t bad_row = -1;
    CUEMBED_UNROLL
    for (int turn = turns - 1; turn >= 0; --turn) {
      const std::int64_t row = row_of(turn);
      located[lane + turn * lanes] = {
          job.locate(row, keys[turn], [&](const Fault&) { bad_row = row; }), row_address(out, row)};
    }
    return bad_row;
  }

  template <class Piece>
  __device__ __forceinline__ void move(Piece fill, int lane_pieces) const {
    constexpr int most = most_lane_pieces(sizeof(Piece));
    // Calls `f(u, exists, row, piece of that row)` for this lane's pieces.
    const auto for_each_piece = [&](const auto& f) {
      CUEMBED_UNROLL
      for (int u = 0; u < most; ++u) {
        if (u > 0 && u % copy_lane_rows == 0 && u >= lane_pieces) return;
        const std::uint32_t piece = begin + lane + u * lanes;
        const std::uint32_t row = row_pieces.divide(piece);
        f(u, piece < end, located[piece < end ? row : 0], piece - row * row_pieces.value());
      }
    };
    Piece pieces[most];
    for_each_piece([&](int u, bool exists, const LocatedRow& row, std::uint32_t at) {
      const auto* source = static_cast<const Piece*>(row.source);
      pieces[u] = (exists & (source != nullptr)) ? load_input<1>(source + at)[0] : fill;
    });
    for_each_piece([&](int u, bool exists, const LocatedRow& row, std::uint32_t at) {
      auto* const target = static_cast<Piece*>(row.target);
      if (exists) store_output(target + at, vec<Piece, 1>{pieces[u]});
    });
  }

  __device__ __forceinline__ void move(const CopyPlan& plan, std::uint64_t pattern) const {
    const auto fill = bit_cast<uint2>(pattern);
    const int count = plan.lane_pieces;
    if (plan.piece_bytes == 16) return move(uint4{fill.x, fill.y, fill.x, fill.y}, count);
    if (plan.piece_bytes == 8) return move(fill, count);
    plan.piece_bytes == 4 ? move(fill.x, count) : move(static_cast<std::uint16_t>(fill.x), count);
  }
};

/// Does the share of one job that falls to its block number `block`.
template <int lanes, class Job, class Out>
__device__ __forceinline__ void copy_pieces(const Job& job, const Out& out, const CopyPlan& plan,
                                            std::uint32_t block, const Reporter& report) {
  const WarpCopy<lanes> copy(plan, block, row_count(out));
  std::int64_t bad_row = -1;
  if (copy.rows > lanes) {
    bad_row = copy.template locate<copy_lane_rows>(job, out);
  } else if (copy.rows > 0) {
    bad_row = copy.template locate<1>(job, out);
  }
  if (bad_row >= 0) job.locate(bad_row, job.read(bad_row, no_key), report);
  // `lanes` may be more than this device's warps have.
  lanes == warp_lanes ? __syncwarp() : __syncthreads();
  if (copy.rows > 0) copy.move(plan, job.fill());
}

template <int lanes, class Job, class Out>
__global__ void __launch_bounds__(copy_threads, blocks_that_fit(copy_threads, copy_resident_blocks))
    copy_rows_kernel(const Job job, const Out out, const CopyPlan plan, const Reporter report,
                     Overlap overlap) {
  if (!overlap.begin()) return;
  copy_pieces<lanes>(job, out, plan, blockIdx.x, report);
  if (grid_stride().first < job.checks()) report(job.fault(grid_stride().first));
}

template <int lanes = warp_lanes, class Job, class Out>
void copy_rows(CudaContext& context, const Job& job, const Out& out) {
  const CopyPlan plan = plan_copy(job, out);
  const std::int64_t blocks =
      std::max(plan.blocks(row_count(out)), ceil_div<std::int64_t>(job.checks(), copy_threads));
  launch(context, copy_rows_kernel<lanes, Job, Out>,
         {context.overlap.blocks_for(blocks), copy_threads}, job, out, plan, context.report,
         context.overlap);
}

inline void zero_rows(CudaContext& context, OutMatrix out) {
  if (out.rows == 0) return;
  const std::int64_t row_bytes = out.width * size_of(out.dtype);
  const std::int64_t pitch = out.rows > 1 ? out.stride * size_of(out.dtype) : row_bytes;
  char* const lowest =
      static_cast<char*>(out.data) + std::min<std::int64_t>((out.rows - 1) * pitch, 0);
  check(std::abs(pitch) == row_bytes
            ? cudaMemsetAsync(lowest, 0, out.rows * row_bytes, context.stream)
            : cudaMemset2DAsync(lowest, std::abs(pitch), 0, row_bytes, out.rows, context.stream),
        "to clear an output");
}

}  // namespace cuembed::detail::cuda

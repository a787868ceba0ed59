// The scoring kernel. A block keeps to one tile of queries, and each of its warps streams tiles of
// 32 rows past them. A sink says which rows those are, and what becomes of their scores.
#pragma once

#include <cstdint>

#include "cuembed/detail/cuda/runtime/context.cuh"
#include "cuembed/detail/cuda/top_k/sinks.cuh"

namespace cuembed::detail::cuda {

/// A place in a block's sequence of chunks, and the stage that holds it.
struct ChunkCursor {
  std::uint32_t tile = 0;
  int chunk = 0;
  int stage = 0;

  __device__ void advance(const StageLayout& layout) {
    if (++stage == layout.stages) stage = 0;
    if (++chunk < layout.chunks) return;
    chunk = 0;
    ++tile;
  }
};

template <class Products, class Sink>
__global__ void __launch_bounds__(score_most_threads)
    score_tiles_kernel(const __grid_constant__ TopKPass pass,
                       const __grid_constant__ StageLayout layout) {
  extern __shared__ uint4 staged_words[];
  auto* const shared = reinterpret_cast<std::uint8_t*>(staged_words);
  const Search& search = pass.search;
  const ScoreShare share(pass, Sink::tile_queries);
  // The kernel before this one is the search's own, and it has waited for those that may write the
  // table. So the first rows may be on their way before it ends.
  if (!Sink::knows_its_rows) await_earlier_kernels();

  Sink sink(pass, share);
  const std::uint32_t tiles = sink.tiles();
  const auto row_of = [&](std::uint32_t tile) {
    return search.row_at(
        pass.first_position +
        min(sink.position(tile, row_in_slot<Products::rows>(lane_id())), pass.positions - 1));
  };
  ChunkCursor copied;
  ChunkCursor scored;
  std::uint32_t own_row = row_of(0);
  std::uint32_t position = 0;
  Products sums;
  TileFilter<Products> filter;
  // The copies run `stages - 1` chunks ahead of the products.
  for (int lead = layout.stages - 1; scored.tile < tiles; lead = max(lead - 1, 0)) {
    if (lead == 0) {
      if (scored.chunk == 0) {
        position = sink.position(scored.tile, lane_id());
        filter.load(pass, share, position);
      }
      await_stage(layout.stages - 2);
      // Only the queries are shared, so warps go at their own pace once those have all arrived.
      if (layout.holds_queries && scored.tile > 0) {
        __syncwarp();
      } else {
        __syncthreads();
      }
    }
    if (copied.tile < tiles) {
      copy_rows(layout, shared + layout.rows_at(copied.stage, warp_id()), search.table.matrix.data,
                own_row, copied.chunk);
      if (!layout.holds_queries || copied.tile == 0) {
        if (Sink::knows_its_rows && lead == layout.stages - 1) await_earlier_kernels();
        copy_queries(layout, shared + layout.queries_at(copied.stage, copied.chunk), pass.scratch,
                     share.first_query, share.queries, copied.chunk);
      }
      copied.advance(layout);
      if (copied.chunk == 0 && copied.tile < tiles) own_row = row_of(copied.tile);
    }
    commit_stage();
    if (lead > 0) continue;

    const int columns_left =
        static_cast<int>(search.queries.width) - scored.chunk * layout.chunk_columns;
    sums.add(search, layout,
             {shared + layout.rows_at(scored.stage, warp_id()),
              shared + layout.queries_at(scored.stage, scored.chunk),
              min(columns_left, layout.chunk_columns)});
    if (scored.chunk == layout.chunks - 1) {
      if (search.is_cosine) {
        sums.gather_squares();
        CUEMBED_UNROLL
        for (float& squares : sums.squares) squares = inverse_norm(squares);
      }
      sink.take(sums, filter, scored.tile,
                __shfl_sync(all_lanes, position, Products::row_lane() * Products::rows));
      sums = Products{};
    }
    scored.advance(layout);
  }
}

}  // namespace cuembed::detail::cuda

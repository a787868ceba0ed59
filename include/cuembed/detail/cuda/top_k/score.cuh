// The scoring kernel. A block keeps to one tile of queries, and each of its warps streams tiles of
// 32 rows past them. A sink says which rows those are, and what becomes of their scores.
#pragma once

#include <cstdint>

#include "cuembed/detail/cuda/runtime/context.cuh"
#include "cuembed/detail/cuda/top_k/sinks.cuh"

namespace cuembed::detail::cuda {

/// Runs the copies of a block's chunks, `stages - 1` ahead of the products.
template <int R, class Sink>
class ChunkStream {
 public:
  __device__ __forceinline__ ChunkStream(const TopKPass& pass, const StageLayout& layout,
                                         const ScoreShare& share, const Sink& sink)
      : pass_(pass),
        layout_(layout),
        share_(share),
        sink_(sink),
        tiles_(sink.tiles()),
        own_row_(row_of(0)) {}

  __device__ std::uint32_t tiles() const { return tiles_; }

  /// Waits for a tile's chunk, and starts the copy of a later one. Chunks are asked for in order.
  __device__ __forceinline__ StagedChunk next(std::uint32_t tile, int chunk) {
    // The first call fills the pipeline, in a loop so that the copies' code is there only once.
#pragma unroll 1
    for (int lead = tile == 0 && chunk == 0 ? layout_.stages - 1 : 0; lead >= 0; --lead) {
      if (lead == 0) await_chunk(tile);
      if (copied_tile_ < tiles_) copy_chunk();
      commit_stage();
      if (++stage_ == layout_.stages) stage_ = 0;
    }
    // The stage that the next copy will overwrite is the one whose chunk has just arrived.
    const int columns_left =
        static_cast<int>(pass_.search.queries.width) - chunk * layout_.chunk_columns;
    return {shared() + layout_.rows_at(stage_, warp_id()),
            shared() + layout_.queries_at(stage_, chunk), min(columns_left, layout_.chunk_columns)};
  }

 private:
  __device__ static std::uint8_t* shared() {
    extern __shared__ uint4 staged_words[];
    return reinterpret_cast<std::uint8_t*>(staged_words);
  }

  /// The table's row for the slot with this lane's number. Positions past the end repeat the last.
  __device__ __forceinline__ std::uint32_t row_of(std::uint32_t tile) const {
    const std::uint32_t position = sink_.position(tile, row_in_slot<R>(lane_id()));
    return pass_.search.row_at(pass_.first_position + min(position, pass_.positions - 1));
  }

  __device__ __forceinline__ void await_chunk(std::uint32_t tile) const {
    await_stage(layout_.stages - 2);
    // Only the queries are shared, so warps go at their own pace once those have all arrived.
    if (layout_.holds_queries && tile > 0) return __syncwarp();
    __syncthreads();
  }

  __device__ __forceinline__ void copy_chunk() {
    copy_rows(layout_, shared() + layout_.rows_at(stage_, warp_id()),
              pass_.search.table.matrix.data, own_row_, copied_chunk_);
    if (!layout_.holds_queries || copied_tile_ == 0) {
      // The kernel before this one is the search's own, and it has waited for those that may write
      // the table. So the first rows may be on their way before it ends.
      if (Sink::knows_its_rows && copied_tile_ == 0 && copied_chunk_ == 0) await_earlier_kernels();
      copy_queries(layout_, shared() + layout_.queries_at(stage_, copied_chunk_), pass_.scratch,
                   share_.first_query, share_.queries, copied_chunk_);
    }
    if (++copied_chunk_ < layout_.chunks) return;
    copied_chunk_ = 0;
    if (++copied_tile_ < tiles_) own_row_ = row_of(copied_tile_);
  }

  const TopKPass& pass_;
  const StageLayout& layout_;
  const ScoreShare& share_;
  const Sink& sink_;
  std::uint32_t tiles_;
  std::uint32_t own_row_;
  /// What the next copy takes, and where it goes.
  std::uint32_t copied_tile_ = 0;
  int copied_chunk_ = 0;
  int stage_ = 0;
};

template <class Products, class Sink>
__global__ void __launch_bounds__(score_most_threads,
                                  blocks_that_fit(score_most_threads, Products::resident_blocks))
    score_tiles_kernel(const __grid_constant__ TopKPass pass,
                       const __grid_constant__ StageLayout layout) {
  const ScoreShare share(pass, Sink::tile_queries);
  // Exclusions are read before a tile's first chunk has been asked for.
  if (!Sink::knows_its_rows || pass.search.has_exclusions) await_earlier_kernels();
  Sink sink(pass, share);
  ChunkStream<Products::rows, Sink> stream(pass, layout, share, sink);
#pragma unroll 1
  for (std::uint32_t tile = 0; tile < stream.tiles(); ++tile) {
    const std::uint32_t position = sink.position(tile, lane_id());
    TileFilter<Products> filter;
    filter.load(pass, share, position);
    Products sums;
    int chunk = 0;
#pragma unroll 1
    do {
      sums.add(pass.search, layout, stream.next(tile, chunk));
    } while (++chunk < layout.chunks);
    if (pass.search.is_cosine) {
      sums.gather_squares();
      CUEMBED_UNROLL
      for (float& squares : sums.squares) squares = inverse_norm(squares);
    }
    sink.take(sums, filter, tile,
              __shfl_sync(all_lanes, position, Products::row_lane() * Products::rows));
  }
}

}  // namespace cuembed::detail::cuda

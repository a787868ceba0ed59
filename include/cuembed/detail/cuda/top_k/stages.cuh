// How rows and queries reach shared memory: a chunk of their columns at a time, by asynchronous
// copies into a ring of stages. The copies move bytes, so they serve every format and alignment.
#pragma once

#include <cstdint>

#include "cuembed/detail/cuda/runtime/warp.cuh"
#include "cuembed/detail/cuda/top_k/plan.hpp"

namespace cuembed::detail::cuda {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
inline constexpr bool is_from_ampere_on = true;
#else
inline constexpr bool is_from_ampere_on = false;
#endif

/// Follows each row in shared memory, so that 8 rows lie in different banks. A quantized row's tail
/// is kept there.
inline constexpr int stage_padding = 16;

/// The loops that copy and multiply are unrolled over up to this many bytes of a row.
inline constexpr int least_chunk = 64;

struct StageLayout {
  int warps;
  int chunk_bytes;
  int stages;
  /// The stages that rows take, which are fewer if a block has fewer chunks to read.
  int row_stages;
  int chunks;
  int chunk_columns;
  int last_chunk_bytes;
  /// The queries of a stage, and their bytes for a chunk.
  int query_rows;
  int query_chunk_bytes;
  /// Whether all the queries' chunks stay in shared memory, and are copied only once.
  bool holds_queries;

  /// The table's bytes from row to row, and the widest copy that its addresses and sizes allow.
  std::int64_t pitch;
  int alignment;
  /// The binary logarithm of the lanes that copy a row's chunk.
  int lane_bits;
  std::uint32_t tail_offset;
  int tail_bytes;
  /// For rows of 16-byte pieces that are all read, once. It gains 2% of the memory's bandwidth.
  bool reads_ahead;

  CUEMBED_HD int row_pitch() const { return chunk_bytes + stage_padding; }
  CUEMBED_HD int query_pitch() const { return query_chunk_bytes + stage_padding; }

  /// Where a warp's rows and the block's queries lie, in bytes from the start of shared memory.
  CUEMBED_HD int rows_at(int stage, int warp) const {
    return (stage * warps + warp) * warp_lanes * row_pitch();
  }
  CUEMBED_HD int queries_at(int stage, int chunk) const {
    return rows_at(row_stages, 0) + (holds_queries ? chunk : stage) * query_rows * query_pitch();
  }

  std::int64_t bytes() const {
    return rows_at(row_stages, 0) +
           std::int64_t{holds_queries ? chunks : stages} * query_rows * query_pitch();
  }
};

/// Which of a warp's 32 rows lies in a slot of its stage, if each thread scores R adjacent rows.
/// Adjacent lanes then read adjacent slots.
template <int R>
__device__ __forceinline__ std::uint32_t row_in_slot(std::uint32_t slot) {
  return slot % (warp_lanes / R) * R + slot / (warp_lanes / R);
}

__device__ __forceinline__ std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Copies the first `valid` bytes of a piece, and fills the rest with zeros. A piece has
/// `alignment` bytes, and all or none are valid. Below 4, it has 4, and its copy is not
/// asynchronous. L2 fetches 256 bytes at a time for a piece that `reads_ahead`, and for any of 4 or
/// 8 bytes.
template <int alignment, bool reads_ahead = false>
__device__ __forceinline__ void copy_piece(std::uint8_t* target, const std::uint8_t* source,
                                           int valid) {
  [[maybe_unused]] const std::uint32_t to = shared_address(target);
  if constexpr (is_from_ampere_on && alignment == 16 && reads_ahead) {
    asm volatile(
        "{ .reg .pred skips; setp.le.s32 skips, %2, 0;"
        "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, skips; }" ::"r"(to),
        "l"(source), "r"(valid));
  } else if constexpr (is_from_ampere_on && alignment == 16) {
    asm volatile(
        "{ .reg .pred skips; setp.le.s32 skips, %2, 0;"
        "cp.async.cg.shared.global [%0], [%1], 16, skips; }" ::"r"(to),
        "l"(source), "r"(valid));
  } else if constexpr (is_from_ampere_on && alignment >= 4) {
    asm volatile(
        "{ .reg .pred skips; setp.le.s32 skips, %2, 0;"
        "cp.async.ca.shared.global.L2::256B [%0], [%1], %3, skips; }" ::"r"(to),
        "l"(source), "r"(valid), "n"(alignment));
  } else {
    using Word = std::conditional_t<alignment == 1, std::uint8_t, std::uint16_t>;
    vec<Word, larger(alignment, 4) / sizeof(Word)> piece{};
    CUEMBED_UNROLL
    for (int i = 0; i < larger(alignment, 4); i += sizeof(Word)) {
      if (i < valid) piece[i / sizeof(Word)] = __ldg(reinterpret_cast<const Word*>(source + i));
    }
    store(reinterpret_cast<Word*>(target), piece);
  }
}

/// Ends the copies of one stage.
__device__ __forceinline__ void commit_stage() {
  if constexpr (is_from_ampere_on) asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits until only the last `pending` of this thread's stages are on their way.
__device__ __forceinline__ void await_stage([[maybe_unused]] int pending) {
  static_assert(score_most_stages == 4);
  if constexpr (is_from_ampere_on) {
    if (pending == 0) asm volatile("cp.async.wait_group 0;" ::: "memory");
    if (pending == 1) asm volatile("cp.async.wait_group 1;" ::: "memory");
    if (pending == 2) asm volatile("cp.async.wait_group 2;" ::: "memory");
  }
}

template <int alignment, bool reads_ahead = false>
__device__ __forceinline__ void copy_pieces(const StageLayout& layout, std::uint8_t* stage,
                                            const std::uint8_t* table, std::uint32_t own_row,
                                            int chunk) {
  constexpr int piece = larger(alignment, 4);
  // Copies that are not asynchronous must be in flight together.
  constexpr int unrolled = alignment < 4 ? 16 : 4;
  const int offset = lane_id() * piece & (layout.chunk_bytes - 1);
  const int valid =
      (chunk == layout.chunks - 1 ? layout.last_chunk_bytes : layout.chunk_bytes) - offset;
  const std::uint8_t* const source =
      computed_now(table + std::int64_t{chunk} * layout.chunk_bytes + (valid > 0 ? offset : 0));
  const int step = warp_lanes >> layout.lane_bits;
  int slot = lane_id() >> layout.lane_bits;
  std::uint8_t* target = stage + slot * layout.row_pitch() + offset;
#pragma unroll 1
  for (int done = 0; done < warp_lanes; done += unrolled * step) {
    std::uint32_t rows[unrolled];
    CUEMBED_UNROLL
    for (int i = 0; i < unrolled; ++i, slot += step)
      rows[i] = __shfl_sync(all_lanes, own_row, slot);
    CUEMBED_UNROLL
    for (int i = 0; i < unrolled; ++i, target += step * layout.row_pitch()) {
      copy_piece<alignment, reads_ahead>(target, source + rows[i] * layout.pitch, valid);
    }
  }
  CUEMBED_UNROLL
  for (int at = 0; at < 8 && piece <= 8; at += piece) {
    if (at >= layout.tail_bytes) break;
    copy_piece<alignment>(stage + lane_id() * layout.row_pitch() + layout.chunk_bytes + at,
                          table + own_row * layout.pitch + layout.tail_offset + at, piece);
  }
}

/// A warp starts to copy a chunk of 32 rows. Each lane names the row for the slot of its number.
__device__ __forceinline__ void copy_rows(const StageLayout& layout, std::uint8_t* stage,
                                          const void* table, std::uint32_t own_row, int chunk) {
  const auto* const bytes = static_cast<const std::uint8_t*>(table);
  if (layout.reads_ahead) return copy_pieces<16, true>(layout, stage, bytes, own_row, chunk);
  if (layout.alignment == 16) return copy_pieces<16>(layout, stage, bytes, own_row, chunk);
  if (layout.alignment == 8) return copy_pieces<8>(layout, stage, bytes, own_row, chunk);
  if (layout.alignment == 4) return copy_pieces<4>(layout, stage, bytes, own_row, chunk);
  if (layout.alignment == 2) return copy_pieces<2>(layout, stage, bytes, own_row, chunk);
  copy_pieces<1>(layout, stage, bytes, own_row, chunk);
}

/// A block starts to copy a chunk of `count` prepared queries.
__device__ __forceinline__ void copy_queries(const StageLayout& layout, std::uint8_t* stage,
                                             const TopKScratch& scratch, int first, int count,
                                             int chunk) {
  const std::int64_t start = std::int64_t{chunk} * layout.query_chunk_bytes;
  const auto bytes = static_cast<int>(
      smaller<std::int64_t>(layout.query_chunk_bytes, scratch.query_pitch - start));
  // Up to a warp's lanes share a query.
  const int lane_bits = min(__ffs(layout.query_chunk_bytes / 16) - 1, 5);
  const int own = threadIdx.x >> lane_bits;
  const int step = blockDim.x >> lane_bits;
#pragma unroll 1
  for (int offset = (threadIdx.x - (own << lane_bits)) * 16; offset < bytes;
       offset += 16 << lane_bits) {
    const std::uint8_t* source =
        scratch.queries + (first + own) * scratch.query_pitch + start + offset;
    std::uint8_t* target = stage + own * layout.query_pitch() + offset;
#pragma unroll 2
    for (int query = own; query < count; query += step) {
      copy_piece<16>(target, source, 16);
      source += step * scratch.query_pitch;
      target += step * layout.query_pitch();
    }
  }
}

/// Shrinks the pipeline until it takes at most `shared_bytes`.
inline StageLayout lay_out_stages(const Search& search, ScorePipeline pipeline, int query_rows,
                                  bool has_one_tile, std::int64_t shared_bytes) {
  const SearchedTable& table = search.table;
  const std::int64_t row_bytes = table.code_bytes();
  StageLayout layout{};
  layout.pitch = table.pitch();
  layout.tail_bytes = table.tail_bytes();
  layout.tail_offset = layout.tail_bytes > 0 ? static_cast<std::uint32_t>(row_bytes) : 0;
  layout.alignment = static_cast<int>(
      widest_access(reinterpret_cast<std::uintptr_t>(table.matrix.data) |
                    static_cast<std::size_t>(layout.pitch | row_bytes | layout.tail_bytes)));
  layout.query_rows = query_rows;
  layout.reads_ahead = layout.alignment == 16 && layout.pitch == row_bytes &&
                       search.candidates == nullptr && search.queries.rows <= query_rows;
  layout.warps = pipeline.warps;
  layout.stages = pipeline.stages;
  const int piece = std::max(layout.alignment, 4);
  int chunk = std::min(pipeline.chunk_bytes, warp_lanes * piece);
  while (chunk / 2 >= row_bytes) chunk /= 2;
  while (true) {
    layout.chunk_bytes = std::max(chunk, least_chunk);
    layout.chunks = static_cast<int>(ceil_div<std::int64_t>(row_bytes, layout.chunk_bytes));
    layout.row_stages = has_one_tile ? std::min(layout.chunks, layout.stages) : layout.stages;
    layout.lane_bits = bit_width(layout.chunk_bytes / piece - 1);
    layout.chunk_columns = layout.chunk_bytes * 8 / table.bits();
    layout.last_chunk_bytes = static_cast<int>((row_bytes - 1) % layout.chunk_bytes) + 1;
    layout.query_chunk_bytes = layout.chunk_columns * (uses_tensor_cores(search) ? 2 : 4);
    layout.holds_queries = !has_one_tile || layout.chunks <= layout.stages;
    if (layout.bytes() > shared_bytes) layout.holds_queries = layout.chunks <= layout.stages;
    if (layout.bytes() <= shared_bytes || (chunk <= least_chunk && layout.warps == 1))
      return layout;
    (chunk > least_chunk ? chunk : layout.warps) /= 2;
  }
}

}  // namespace cuembed::detail::cuda

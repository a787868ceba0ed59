// Clears the rows of gradients that backward will not write.
#pragma once

#include <algorithm>

#include "cuembed/detail/cuda/copy/row_copy.cuh"
#include "cuembed/detail/engine/transposed.hpp"

namespace cuembed::detail::cuda {

__device__ inline void zero_rows_from(const OutMatrix& m, std::int64_t first_row, GridStride grid) {
  const std::int64_t row_bytes = m.width * size_of(m.dtype);
  const std::int64_t pitch = m.stride * size_of(m.dtype);
  char* const first = static_cast<char*>(m.data) + first_row * pitch;
  const auto fill = [&](auto zero) {
    using Piece = decltype(zero);
    const std::int64_t pieces = row_bytes / sizeof(Piece);
    for (std::int64_t i = grid.first; i < (m.rows - first_row) * pieces; i += grid.step) {
      const std::int64_t row = pitch == row_bytes ? 0 : i / pieces;
      reinterpret_cast<Piece*>(first + row * pitch)[i - row * pieces] = zero;
    }
  };
  const bool aligned = (reinterpret_cast<std::uintptr_t>(first) | row_bytes | pitch) % 16 == 0;
  aligned ? fill(uint4{}) : fill(std::uint16_t{});
}

template <class Grad>
__global__ void zero_gradients_kernel(const Grad* grads, unsigned blocks_each) {
  await_earlier_kernels();
  zero_rows_from(grads[blockIdx.x / blocks_each].values, 0,
                 {std::int64_t{blockIdx.x % blocks_each} * blockDim.x + threadIdx.x,
                  std::int64_t{blocks_each} * blockDim.x});
}

// A template, so that only its callers compile the kernel.
template <class Grads, class Grad>
void zero_gradients(CudaContext& context, const Grads& grads, const Grad* uploaded) {
  constexpr int threads = 512;
  std::int64_t most = 0;
  for (const Grad& grad : grads) most = std::max(most, grad.values.rows * grad.values.width);
  const auto blocks_each = static_cast<unsigned>(
      std::clamp<std::int64_t>(most / (threads * context.tuning.finish_elements), 1,
                               context.tuning.finish_warps * warp_lanes / threads));
  launch(context, zero_gradients_kernel<Grad>,
         {static_cast<std::int64_t>(blocks_each * grads.size()), threads}, uploaded, blocks_each);
}

/// Each lane searches the transpose for one row, and its warp then clears those that were not
/// found.
template <class Out>
__global__ void zero_unnamed_rows_kernel(const Out out, const TransposedView transposed) {
  await_earlier_kernels();
  const std::int64_t row = grid_stride().first;
  const std::int32_t entries = transposed.summary->entries;
  const std::int32_t last =
      last_where(entries, [&](std::int32_t i) { return transposed.rows[i] <= row; });
  const bool is_named = entries > 0 && transposed.rows[last] == row;
  for (unsigned left = __ballot_sync(all_lanes, row < out.rows && !is_named); left != 0;
       left &= left - 1) {
    zero_rows_from(out.block(row - lane_id() + __ffs(left) - 1, 0, 1, out.width), 0,
                   {lane_id(), warp_lanes});
  }
}

/// Clears at least the rows of a lone table's full gradient that the transpose does not name.
template <class Out>
void zero_unnamed_rows(CudaContext& context, Out out, const TransposedView& transposed) {
  constexpr int threads = 128;
  // A memset is quicker unless many rows may be named, and there are enough to fill the GPU.
  const bool searches = row_bytes(out) >= context.tuning.wide_row_bytes &&
                        transposed.nnz >= out.rows / 2 &&
                        out.rows >= context.tuning.finish_warps * warp_lanes / 2;
  if (!searches) return zero_rows(context, out);
  launch(context, zero_unnamed_rows_kernel<Out>,
         {ceil_div<std::int64_t>(out.rows, threads), threads}, out, transposed);
}

}  // namespace cuembed::detail::cuda

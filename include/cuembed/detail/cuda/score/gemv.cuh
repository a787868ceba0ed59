// The kernels of the matrix-vector product: `score_rows` for a row-major matrix, and
// `score_columns` for a transposed one. A long sum is split over blocks (split-K), and a second
// launch adds the partial sums in order.
#pragma once

#include "cuembed/detail/cuda/score/gemv_plan.hpp"
#include "cuembed/detail/cuda/score/row_reduce.cuh"
#include "cuembed/detail/engine/scores.hpp"

namespace cuembed::detail::cuda {

/// A thread's coordinates in a `GemvPlan`: its lane group, and its block's tile and split.
struct GemvThread {
  int lanes;
  int member;
  int groups;
  int group;
  std::uint32_t tile;
  std::uint32_t split;
  /// The range of the vector that the split covers.
  int begin;
  int end;

  __device__ explicit GemvThread(const GemvPlan& plan)
      : lanes(1 << plan.lane_bits),
        member(threadIdx.x & (lanes - 1)),
        groups(blockDim.x >> plan.lane_bits),
        group(threadIdx.x >> plan.lane_bits),
        tile(plan.splits.divide(blockIdx.x)),
        split(blockIdx.x - tile * plan.splits.value()),
        begin(split * plan.split_length),
        end(min(begin + plan.split_length, plan.length)) {}
};

/// Sums over groups of `lanes` threads, up to a whole block. Each group's first thread gets the
/// result.
template <class Acc, int rows>
__device__ __forceinline__ vec<Acc, rows> sum_groups(vec<Acc, rows> sums, int lanes) {
  CUEMBED_UNROLL
  for (int distance = 1; distance < warp_lanes; distance *= 2) {
    if (distance >= lanes) return sums;
    CUEMBED_UNROLL
    for (int r = 0; r < rows; ++r) sums[r] += __shfl_xor_sync(all_lanes, sums[r], distance);
  }
  if (lanes == warp_lanes) return sums;
  __shared__ vec<Acc, rows> of_warps[gemv_threads / warp_lanes];
  if (lane_id() == 0) of_warps[warp_id()] = sums;
  __syncthreads();
  if ((threadIdx.x & (lanes - 1)) != 0) return sums;
#pragma unroll 1
  for (int w = 1; w < lanes / warp_lanes; ++w) sums = sums + of_warps[warp_id() + w];
  return sums;
}

/// Copies columns `first` up to `last` of the vector to shared memory, with the whole block.
template <class Acc>
__device__ __forceinline__ const Acc* stage_vector(InFloats vector, int first, int last) {
  extern __shared__ uint4 staged_words[];
  Acc* const stage = reinterpret_cast<Acc*>(staged_words);
  with_dtype(vector.dtype, [&](auto type) {
    const auto* given = static_cast<const typename decltype(type)::type*>(vector.data) + first;
#pragma unroll 4
    for (int i = threadIdx.x; i < last - first; i += blockDim.x) stage[i] = cast<Acc>(given[i]);
  });
  __syncthreads();
  return stage;
}

/// A lane group takes `rows` rows, and a lane has `depth` loads of each in flight. A vector that is
/// not `staged` in shared memory must be aligned, and of the source's type or that of the sums.
template <int N, int rows, int depth, bool staged, class Source>
__global__ void __launch_bounds__(gemv_threads, blocks_that_fit(gemv_threads, gemv_resident_blocks))
    score_rows_kernel(const Source source, const InFloats vector, const OutFloats out,
                      const GemvPlan plan) {
  using T = typename Source::Element;
  using Acc = Wide<T>;
  // A small product takes less time than a launch, so the next kernel may start at once.
  admit_next_kernel();
  const GemvThread thread(plan);
  const int step = thread.lanes * N;
  const std::int64_t first_row = std::int64_t{thread.tile} * (thread.groups * rows) + thread.group;
  // Rows past the end repeat the last one, which keeps the loads free of branches.
  typename Source::Row operands[rows];
  CUEMBED_UNROLL
  for (int r = 0; r < rows; ++r) {
    operands[r] = source.locate(min(first_row + r * thread.groups, plan.results - 1), 0);
  }
  if (blockIdx.x < plan.early_blocks) {
    const int stop = min(thread.end, thread.begin + depth * step);
    for (int column = thread.begin + thread.member * N; column < stop; column += step) {
      CUEMBED_UNROLL
      for (int r = 0; r < rows; ++r) prefetch_line(source.address(operands[r], column));
    }
  }
  await_earlier_kernels();

  vec<Acc, rows> sums{};
  const auto add = [&](const auto* factors, int first, int last) {
    add_products<N, depth>(RowScores{source, factors, first}, operands, first + thread.member * N,
                           last, step, sums);
  };
  if constexpr (staged) {
    for (int first = thread.begin; first < thread.end; first += gemv_staged_columns) {
      const int last = min(first + gemv_staged_columns, thread.end);
      if (first != thread.begin) __syncthreads();
      add(stage_vector<Acc>(vector, first, last), first, last);
    }
  } else if (std::is_same_v<T, Acc> || vector.dtype == dtype_of<T>()) {
    add(static_cast<const T*>(vector.data) + thread.begin, thread.begin, thread.end);
  } else {
    add(static_cast<const Acc*>(vector.data) + thread.begin, thread.begin, thread.end);
  }
  sums = sum_groups(sums, thread.lanes);
  if (thread.member != 0) return;
  with_dtype(out.dtype, [&](auto type) {
    using Out = typename decltype(type)::type;
    CUEMBED_UNROLL
    for (int r = 0; r < rows; ++r) {
      const std::int64_t row = first_row + r * thread.groups;
      if (row >= plan.results) break;
      static_cast<Out*>(out.data)[row * plan.splits.value() + thread.split] = cast<Out>(sums[r]);
    }
  });
}

/// For products so small that only their latency counts. A lane has one load, and all addresses are
/// computed before the wait for earlier kernels. The vector must be aligned, and of the source's
/// type.
template <int N, class Source>
__global__ void score_few_kernel(const Source source, const InFloats vector, const OutFloats out,
                                 const GemvPlan plan) {
  using T = typename Source::Element;
  admit_next_kernel();
  const LaneGroups groups{plan.lane_bits};
  const std::uint32_t result = (blockIdx.x * blockDim.x + threadIdx.x) >> groups.lane_bits;
  const bool has_columns = groups.member() * N < plan.length;
  const int column = has_columns ? groups.member() * N : 0;
  const auto* const values = computed_now(
      source.locate(min(result, static_cast<std::uint32_t>(plan.results) - 1), 0) + column);
  const T* const factors = computed_now(static_cast<const T*>(vector.data) + column);
  const bool writes = groups.member() == 0 && result < plan.results;
  T* const plain_out = computed_now(
      writes && out.dtype == dtype_of<T>() ? static_cast<T*>(out.data) + result : nullptr);
  prefetch_line(values);
  await_earlier_kernels();

  Wide<T> total = dot(cast<Wide<T>>(source.template read<N>(values, 0)),
                      cast<Wide<T>>(load<N>(in_global(factors))));
  if (!has_columns) total = 0;
  // A needless shuffle costs less than the branches around all of them.
  CUEMBED_UNROLL
  for (int distance = 1; distance < warp_lanes / 2; distance *= 2) {
    const Wide<T> other = __shfl_xor_sync(all_lanes, total, distance);
    if (distance < groups.lanes()) total += other;
  }
  if (groups.lanes() == warp_lanes) total += __shfl_xor_sync(all_lanes, total, warp_lanes / 2);
  if (plain_out != nullptr) {
    *in_global(plain_out) = cast<T>(total);
  } else if (writes) {
    out.set(result, total);
  }
}

/// A lane group takes a slice of the columns, and the block's groups take the rows in turn.
template <int N, class Source>
__global__ void __launch_bounds__(gemv_threads, blocks_that_fit(gemv_threads, gemv_resident_blocks))
    score_columns_kernel(const Source source, const InFloats vector, const OutFloats out,
                         const GemvPlan plan) {
  using T = typename Source::Element;
  using Acc = Wide<T>;
  constexpr int depth = gemv_in_flight;
  admit_next_kernel();
  const GemvThread thread(plan);
  const int first_column = thread.tile * thread.lanes * N;
  // Lanes past the row's end repeat its last columns.
  const int column = min(first_column + thread.member * N, source.width() - N);
  if (blockIdx.x < plan.early_blocks) {
    const int stop = min(thread.end, thread.begin + depth * thread.groups);
    for (int row = thread.begin + thread.group; row < stop; row += thread.groups) {
      prefetch_line(source.locate(row, 0) + column);
    }
  }
  await_earlier_kernels();

  typename Sum<Acc>::template State<N> state{};
#pragma unroll 1
  for (int first = thread.begin + thread.group; first < thread.end;
       first += depth * thread.groups) {
    vec<std::int32_t, depth> rows;
    vec<T, N> loaded[depth];
    CUEMBED_UNROLL
    for (int d = 0; d < depth; ++d) {
      rows[d] = first + d * thread.groups < thread.end ? first + d * thread.groups : -1;
      loaded[d] = source.template read<N>(source.locate(max(rows[d], first), 0), column);
    }
    const auto factors = gather_weights<Acc>(vector, rows);
    CUEMBED_UNROLL
    for (int d = 0; d < depth; ++d) {
      if (rows[d] >= 0) state.template add<PortableMath>(loaded[d], factors[d]);
    }
  }

#pragma unroll 1
  for (int distance = thread.lanes; distance < warp_lanes; distance *= 2) {
    CUEMBED_UNROLL
    for (int i = 0; i < N; ++i) state.sum[i] += __shfl_xor_sync(all_lanes, state.sum[i], distance);
  }
  // A layer holds the slice's sums of one warp, or of one group if that is larger.
  __shared__ vec<Acc, N> layers[gemv_threads];
  layers[threadIdx.x] = state.sum;
  __syncthreads();
  const int layer_size = max(thread.lanes, warp_lanes) * N;
  const int columns = min(thread.lanes * N, source.width() - first_column);
  for (int i = threadIdx.x; i < columns; i += blockDim.x) {
    Acc total = 0;
    for (int at = i; at < blockDim.x * N; at += layer_size)
      total += reinterpret_cast<const Acc*>(layers)[at];
    out.set(std::int64_t{first_column + i} * plan.splits.value() + thread.split, total);
  }
}

/// A lane group adds up the partial sums of one result.
template <class Acc>
__global__ void join_splits_kernel(const Acc* partial_sums, int splits, LaneGroups groups,
                                   std::int64_t results, const OutFloats out) {
  admit_next_kernel();
  const std::int64_t result = grid_stride().first >> groups.lane_bits;
  const Acc* const own = partial_sums + min(result, results - 1) * splits;
  await_earlier_kernels();
  vec<Acc, 1> total{};
#pragma unroll 4
  for (int i = groups.member(); i < splits; i += groups.lanes()) total[0] += own[i];
  total = groups.sum(total, all_lanes);
  if (groups.member() == 0 && result < results) out.set(result, total[0]);
}

template <class Source>
using GemvKernel = void (*)(Source, InFloats, OutFloats, GemvPlan);

template <class Source>
void launch_gemv(CudaContext& context, GemvKernel<Source> kernel, const GemvPlan& plan,
                 const Source& source, InFloats vector, OutFloats out) {
  using Acc = Wide<typename Source::Element>;
  const auto splits = static_cast<int>(plan.splits.value());
  const std::size_t stage = plan.staged ? std::min(plan.split_length, gemv_staged_columns) : 0;
  const LaunchShape shape{plan.tiles * splits, plan.threads, stage * sizeof(Acc)};
  if (splits == 1) return launch(context, kernel, shape, source, vector, out, plan);

  Acc* const partial_sums = context.take<Acc>(plan.results * splits);
  launch(context, kernel, shape, source, vector, OutFloats(partial_sums), plan);
  constexpr int threads = 128;
  const LaneGroups groups{lane_bits_for(splits)};
  launch(context, join_splits_kernel<Acc>,
         {ceil_div<std::int64_t>(plan.results << groups.lane_bits, threads), threads}, partial_sums,
         splits, groups, plan.results, out);
}

template <int N, bool staged, class Source>
GemvKernel<Source> pick_rows_kernel(LoadPattern load_pattern) {
  constexpr int many = gemv_in_flight;
  if constexpr (N * sizeof(typename Source::Element) < 16) {
    return score_rows_kernel<N, many, many, staged, Source>;
  } else {
    if constexpr (!staged && !is_quantized<Source>) {
      if (load_pattern == LoadPattern::single) return score_few_kernel<N, Source>;
    }
    if (load_pattern == LoadPattern::across_rows)
      return score_rows_kernel<N, many, 1, staged, Source>;
    return score_rows_kernel<N, 1, many, staged, Source>;
  }
}

template <class T>
VectorForm vector_form(InFloats vector, int length, int columns) {
  if (access_width({vector.data, vector.dtype, 1, length, 0}) < columns) return VectorForm::other;
  if (vector.dtype == dtype_of<T>()) return VectorForm::like_matrix;
  return vector.dtype == dtype_of<Wide<T>>() ? VectorForm::like_sums : VectorForm::other;
}

template <class Source>
void score_rows(CudaContext& context, const Source& source, InFloats vector, OutFloats out) {
  using T = typename Source::Element;
  GemvTuning tuning(context.tuning.multiprocessors);
  if (is_quantized<Source>) tuning.single_loads = 0;
  with_columns_per_lane<T>(columns_per_lane(source.access_width(), sizeof(T)), [&](auto columns) {
    constexpr int N = decltype(columns)::value;
    const GemvPlan plan = plan_score_rows(tuning, {source.rows(), source.width(), sizeof(T)}, N,
                                          vector_form<T>(vector, source.width(), N));
    const auto pick =
        plan.staged ? pick_rows_kernel<N, true, Source> : pick_rows_kernel<N, false, Source>;
    launch_gemv(context, pick(plan.load_pattern), plan, source, vector, out);
  });
}

template <class Source>
void score_columns(CudaContext& context, const Source& source, InFloats vector, OutFloats out) {
  using T = typename Source::Element;
  with_columns_per_lane<T>(columns_per_lane(source.access_width(), sizeof(T)), [&](auto columns) {
    constexpr int N = decltype(columns)::value;
    launch_gemv(context, score_columns_kernel<N, Source>,
                plan_score_columns(GemvTuning(context.tuning.multiprocessors),
                                   {source.width(), source.rows(), sizeof(T)}, N),
                source, vector, out);
  });
}

}  // namespace cuembed::detail::cuda

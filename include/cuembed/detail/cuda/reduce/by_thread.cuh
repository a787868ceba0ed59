// The gather-reduce engine's leanest schedule for bags of one length. A thread reduces one load's
// columns of one bag, and reads the bag's indices itself. Nothing is staged, so a row takes exactly
// the lanes that it needs and a bag exactly its loads, and a small launch ends sooner.
#pragma once

#include <cstdlib>

#include "cuembed/detail/cuda/reduce/staging.cuh"
#include "cuembed/detail/engine/row_jobs.hpp"

namespace cuembed::detail::cuda {

/// One thread's walk over its bag. `Index` is unsigned, and as wide as the indices.
template <int N, class Index, class T, class Reducer>
struct ThreadWalker {
  const Index* next;
  /// This thread's columns of row 0, and the bytes from row to row.
  const char* columns;
  std::int32_t pitch;
  Index rows;
  /// `rows` if no row is the padding.
  Index padding;
  typename Reducer::template State<N> state{};
  Index largest = 0;

  static constexpr int in_flight = N * sizeof(T) == 16 ? 4 : 8;

  /// Each count of entries has straight code of its own, so that all its loads are in flight
  /// together.
  template <int batch>
  __device__ __forceinline__ void walk(int count) {
#pragma unroll 1
    while (count >= batch) {
      add<batch>();
      count -= batch;
      if (batch < in_flight || count == 0) return;
    }
    if constexpr (batch > 1) walk<batch - 1>(count);
  }

 private:
  __device__ const void* address_of(std::uint64_t row) const {
    return columns + static_cast<std::int64_t>(row * pitch);
  }

  /// From C++, the compiler makes four instructions of this one.
  __device__ const void* address_of(std::uint32_t row) const {
    const void* address = nullptr;
    asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(address) : "r"(row), "r"(pitch), "l"(columns));
    return address;
  }

  template <int count>
  __device__ __forceinline__ void add() {
    vec<T, N> loaded[count];
    typename Reducer::Tag tags[count];
    CUEMBED_UNROLL
    for (int i = 0; i < count; ++i) {
      const Index row = __ldg(next + i);
      const bool is_present = row < rows && row != padding;
      // The address of `zero_slice` would be one more miss in the constant cache.
      Word<vec<T, N>> word{};
      if (is_present) word = __ldg(static_cast<const Word<vec<T, N>>*>(address_of(row)));
      loaded[i] = bit_cast<vec<T, N>>(word);
      // A sum needs no tag to leave the zeros out.
      tags[i] = is_present || std::is_same_v<Reducer, Sum<Wide<T>>> ? 1 : Reducer::absent();
      largest = larger(largest, row);
    }
    CUEMBED_UNROLL
    for (int i = 0; i < count; ++i) state.template add<PortableMath>(loaded[i], tags[i]);
    next += count;
  }
};

/// All that a thread needs before its first load, in as few lines of the constant cache as
/// possible. Each line is a miss when a launch starts, and a small launch feels every one.
template <class T>
struct ThreadJob {
  const void* indices;
  const T* table;
  /// The rows that an index of the bags' width can name.
  std::int64_t rows;
  /// The row that is the padding, or else `rows`.
  std::int64_t padding;
  ThreadPlan plan;
  std::int32_t batch;
  std::int32_t hotness;
  std::int32_t width;
  std::int32_t pitch;
  Overlap overlap;

  ThreadJob(const Lookups& bags, Matrix<const T> matrix, ThreadPlan own_plan, Overlap own_overlap)
      : indices(bags.indices.data),
        table(matrix.data),
        rows(bags.indices.is_64_bit ? bags.num_rows
                                    : std::min(bags.num_rows, std::int64_t{1} << 31)),
        padding(bags.has_padding && bags.padding >= 0 && bags.padding < rows ? bags.padding : rows),
        plan(own_plan),
        batch(bags.batch),
        hotness(bags.hotness),
        width(static_cast<std::int32_t>(matrix.width)),
        pitch(static_cast<std::int32_t>(matrix.stride * sizeof(T))),
        overlap(own_overlap) {}
};

template <int N, class Index, class T, class Reducer, class Sink>
__global__ void __launch_bounds__(
    bag_threads, blocks_that_fit(bag_threads, N * sizeof(T) == 16 || sizeof(Index) == 8 ? 6 : 8))
    by_thread_kernel(const ThreadJob<T> job, const FastPathSink<T, Sink> sink,
                     const Lookups lookups, const Reporter report) {
  using Walker = ThreadWalker<N, Index, T, Reducer>;
  if (!job.overlap.begin()) return;
  const ThreadPlan& plan = job.plan;
  const std::uint32_t slice = plan.slice_blocks.divide(blockIdx.x);
  const std::uint32_t thread =
      (blockIdx.x - slice * plan.slice_blocks.value()) * bag_threads + threadIdx.x;
  const std::uint32_t bag = plan.lanes.divide(thread);
  const int column = ((slice - bag) * plan.lanes.value() + thread) * N;
  if (bag >= job.batch || column >= job.width) return;

  const auto first = static_cast<std::int32_t>(bag * job.hotness);
  Walker walker{static_cast<const Index*>(job.indices) + first,
                reinterpret_cast<const char*>(job.table + column), job.pitch,
                static_cast<Index>(job.rows), static_cast<Index>(job.padding)};
  walker.template walk<Walker::in_flight>(job.hotness);
  sink.use([&](const auto& to) { to.template write<PortableMath>(bag, column, walker.state); });
  // The walk only notes that some index lay outside the table. It may have been the padding.
  if (walker.largest < walker.rows || column != 0) return;
#pragma unroll 1
  for (std::int32_t position = first; position < first + lookups.hotness; ++position) {
    const std::int64_t index = lookups.indices[position];
    if (lookups.is_bad(index)) return report(lookups.index_fault(index, position));
  }
}

/// The kernel keeps the rows' pitch, and its threads' numbers, in 32 bits.
template <class T>
bool suits_threads(const Lookups& lookups, Matrix<const T> table) {
  return std::abs(table.stride) <= INT32_MAX / std::int64_t{sizeof(T)} &&
         lookups.batch * table.width < INT32_MAX - bag_threads;
}

template <int N, class Reducer, class T, class Sink>
void launch_by_thread(CudaContext& context, const Lookups& lookups, Matrix<const T> table,
                      const Sink& sink) {
  // Only this schedule's kernels are small enough to compile for loads of four 16-bit columns too.
  // Those save up to 40%, unless the threads become too few.
  if constexpr (N == 2 && sizeof(T) == 2) {
    if (std::min(access_width(table), sink.access_width()) >= 4 &&
        (row_bytes(table) > sector_bytes ||
         lookups.hotness <= context.tuning.by_thread.short_bag) &&
        lookups.batch * table.width / 4 >= context.tuning.by_thread.threads)
      return launch_by_thread<4, Reducer>(context, lookups, table, sink);
  }
  const std::int64_t pieces = table.width / N;
  const ThreadPlan plan(context.tuning.by_thread, lookups.batch, pieces, N * sizeof(T));
  const auto kernel = lookups.indices.is_64_bit
                          ? by_thread_kernel<N, std::uint64_t, T, Reducer, Sink>
                          : by_thread_kernel<N, std::uint32_t, T, Reducer, Sink>;
  launch(context, kernel, {context.overlap.blocks_for(plan.blocks(pieces)), bag_threads},
         ThreadJob<T>(lookups, table, plan, context.overlap), FastPathSink<T, Sink>(sink), lookups,
         context.report);
}

}  // namespace cuembed::detail::cuda

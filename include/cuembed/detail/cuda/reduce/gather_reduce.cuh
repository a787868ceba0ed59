// The gather-reduce engine: for each segment, sink(segment, reduce of its source rows). This file
// picks the load width and the schedule.
#pragma once

#include <algorithm>

#include "cuembed/detail/cuda/reduce/by_chunk.cuh"
#include "cuembed/detail/cuda/reduce/by_segment.cuh"
#include "cuembed/detail/cuda/reduce/by_thread.cuh"
#include "cuembed/detail/tables/quantized/formats.hpp"

namespace cuembed::detail::cuda {

/// Calls `f` with the columns that a lane takes, as a compile-time constant.
template <class Reducer, class Source, class F>
void with_load_width(int access, const F& f) {
  using T = typename Source::Element;
  if constexpr (std::is_same_v<Source, PositionValues>) {
    f(std::integral_constant<int, 1>{});
  } else if constexpr (is_quantized<Source>) {
    f(std::integral_constant<int, lane_codes>{});
  } else {
    with_columns_per_lane<T, is_common_reduction<Reducer, Source>>(
        columns_per_lane(access, sizeof(T)), f);
  }
}

template <class Source>
RowShape row_shape(const Source& source) {
  return {source.width(), sizeof(typename Source::Element), is_quantized<Source>};
}

template <class Reducer, class Items, class Source, class Sink>
void reduce_by_chunk(CudaContext& context, const SlicedGrid& grid, const Items& items,
                     const Source& source, const Sink& sink, std::int64_t finish_threads = 0) {
  with_load_width<Reducer, Source>(std::min(source.access_width(), sink.access_width()),
                                   [&](auto columns) {
                                     launch_by_chunk<decltype(columns)::value, Reducer>(
                                         context, grid, items, source, sink, finish_threads);
                                   });
}

template <class Source, class Reducer, class Sink>
void gather_reduce(CudaContext& context, const RaggedLookups& lookups, const Source& source,
                   Reducer /*reducer*/, const Sink& sink) {
  reduce_by_chunk<Reducer>(context, plan_bag_chunks(context.tuning, lookups, row_shape(source)),
                           BagItems{lookups, context.report}, source, sink);
}

/// Fixed bags go by segment, unless they are too few and too long to fill the GPU that way.
template <class Source, class Reducer, class Sink>
void gather_reduce(CudaContext& context, const Lookups& lookups, const Source& source,
                   Reducer reducer, const Sink& sink) {
  const auto plan = plan_by_segment(context.tuning, lookups, row_shape(source));
  if (!plan) return gather_reduce(context, RaggedLookups{lookups}, source, reducer, sink);
  const int access = std::min(source.access_width(), sink.access_width());
  with_load_width<Reducer, Source>(access, [&](auto columns) {
    if constexpr (is_common_reduction<Reducer, Source> && !is_quantized<Source>) {
      if (plan->prefers_threads && suits_threads(lookups, source.matrix))
        return launch_by_thread<decltype(columns)::value, Reducer>(context, lookups, source.matrix,
                                                                   sink);
    }
    launch_by_segment<decltype(columns)::value, Reducer>(context, *plan, lookups, source, sink);
  });
}

/// Over `count` sorted entries. Their stream's `finish` clears at most `cleared_rows` rows.
template <class Reducer, class Items, class Source, class Sink>
void reduce_runs(CudaContext& context, const Items& items, std::int64_t count,
                 std::int64_t cleared_rows, const Source& source, const Sink& sink) {
  const RowShape row = row_shape(source);
  reduce_by_chunk<Reducer>(context, plan_run_chunks(context.tuning, count, source.rows(), row),
                           items, source, sink,
                           cleared_rows * row.width / context.tuning.finish_elements);
}

template <class Source, class Reducer, class Sink>
void gather_reduce(CudaContext& context, const RunSegments& segments, const Source& source,
                   Reducer /*reducer*/, const Sink& sink) {
  reduce_runs<Reducer>(context, RunItems{segments, context.report}, segments.transposed.nnz,
                       segments.compressed ? segments.grad.values.rows : 0, source, sink);
}

}  // namespace cuembed::detail::cuda

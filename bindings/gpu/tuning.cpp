// The GPU's tuning, for benchmarks/tune.py. It is no part of the public API.
#include <nanobind/stl/string.h>

#include "cuembed/detail/cuda/tuning/tuning_table.hpp"
#include "ops/operations.hpp"

namespace cuembed::python {
namespace {

namespace nb = nanobind;
using detail::cuda::ChunkTuning;
using detail::cuda::Tuning;

/// Calls `f(name, number)` in the order of the table's entries.
template <class F>
void for_each_knob(Tuning& tuning, const F& f) {
  const auto of_chunks = [&](const std::string& use, ChunkTuning& chunks) {
    f(use + ".slice_bytes", chunks.slice_bytes);
    f(use + ".waves", chunks.waves);
    f(use + ".wave_loads", chunks.wave_loads);
    f(use + ".min_loads", chunks.min_loads);
  };
  f("capability", tuning.capability);
  f("multiprocessors", tuning.multiprocessors);
  f("fixed.slice_bytes", tuning.fixed.slice_bytes);
  f("fixed.warps", tuning.fixed.warps);
  f("fixed.min_bag_lanes", tuning.fixed.min_bag_lanes);
  f("fixed.min_slice_lanes", tuning.fixed.min_slice_lanes);
  f("fixed.min_loads", tuning.fixed.min_loads);
  f("fixed.max_loads", tuning.fixed.max_loads);
  f("fixed.round", tuning.fixed.round);
  f("fixed.turn_warps", tuning.fixed.turn_warps);
  f("by_thread.slice_bytes", tuning.by_thread.slice_bytes);
  f("by_thread.misaligned_slice_bytes", tuning.by_thread.misaligned_slice_bytes);
  f("by_thread.unsplit_bag", tuning.by_thread.unsplit_bag);
  f("by_thread.threads", tuning.by_thread.threads);
  f("by_thread.byte_threads", tuning.by_thread.byte_threads);
  f("by_thread.short_bag", tuning.by_thread.short_bag);
  f("by_thread.staged_short_bag", tuning.by_thread.staged_short_bag);
  f("by_thread.long_bag", tuning.by_thread.long_bag);
  of_chunks("ragged", tuning.ragged);
  of_chunks("features", tuning.features);
  of_chunks("backward", tuning.backward);
  of_chunks("update", tuning.update);
  of_chunks("set_update", tuning.set_update);
  f("sort.one_block", tuning.sort.one_block);
  f("sort.one_cluster", tuning.sort.one_cluster);
  f("sort.cluster_block_items", tuning.sort.cluster_block_items);
  f("sort.grid_block_items", tuning.sort.grid_block_items);
  f("sort.min_items", tuning.sort.min_items);
  f("table_sort.set_keys", tuning.table_sort.set_keys);
  f("table_sort.lone_keys", tuning.table_sort.lone_keys);
  f("table_sort.feature_keys", tuning.table_sort.feature_keys);
  f("table_sort.most_tables", tuning.table_sort.most_tables);
  f("row_order.row_bytes", tuning.row_order.row_bytes);
  f("row_order.table_megabytes", tuning.row_order.table_megabytes);
  f("row_order.read_megabytes", tuning.row_order.read_megabytes);
  f("overlap.max_keys", tuning.overlap.max_keys);
  f("overlap.max_set_keys", tuning.overlap.max_set_keys);
  f("overlap.busy_bytes", tuning.overlap.busy_bytes);
  f("alignment.split_cost", tuning.alignment.split_cost);
  f("alignment.padding_cost", tuning.alignment.padding_cost);
  f("cached_bytes", tuning.cached_bytes);
  f("uncached_bytes", tuning.uncached_bytes);
  f("wide_row_bytes", tuning.wide_row_bytes);
  f("finish_warps", tuning.finish_warps);
  f("finish_elements", tuning.finish_elements);
  f("bag_join_warps", tuning.bag_join_warps);
  f("one_launch_items", tuning.one_launch_items);
}

nb::dict tuning_for(int capability) {
  Tuning tuning = detail::cuda::tuning_for(capability);
  nb::dict knobs;
  for_each_knob(tuning, [&](const std::string& name, int number) { knobs[name.c_str()] = number; });
  return knobs;
}

void use_tuning(const nb::dict& knobs) {
  Tuning tuning{};
  for_each_knob(tuning, [&](const std::string& name, int& number) {
    number = nb::cast<int>(knobs[name.c_str()]);
  });
  detail::cuda::tuning_table() = {tuning};
}

}  // namespace

void bind_tuning(nb::module_& module) {
  module.def("tuning_for", tuning_for);
  module.def("use_tuning", use_tuning);
}

}  // namespace cuembed::python

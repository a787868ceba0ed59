// The tuning of each architecture. `benchmarks/tune.py --write` measures a GPU and writes its
// entry.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "cuembed/detail/cuda/tuning/tuning.hpp"

namespace cuembed::detail::cuda {

/// In order of `capability`. Only the tuning script changes them, while no call runs.
inline std::vector<Tuning>& tuning_table() {
  // clang-format off
  static std::vector<Tuning> table{
      [] {  // NVIDIA H100 80GB HBM3
        Tuning t{};
        t.capability = 90;
        t.multiprocessors = 132;
        t.fixed.slice_bytes = 256;
        t.fixed.warps = 2048;
        t.fixed.min_bag_lanes = 4;
        t.fixed.min_slice_lanes = 8;
        t.fixed.min_loads = 4;
        t.fixed.max_loads = 64;
        t.fixed.round = 128;
        t.fixed.turn_warps = 4096;
        t.by_thread.slice_bytes = 256;
        t.by_thread.misaligned_slice_bytes = 1024;
        t.by_thread.unsplit_bag = 20;
        t.by_thread.threads = 120000;
        t.by_thread.byte_threads = 5000;
        t.by_thread.short_bag = 8;
        t.by_thread.staged_short_bag = 4;
        t.by_thread.long_bag = 16;
        t.ragged.slice_bytes = 256;
        t.ragged.waves = 8;
        t.ragged.wave_loads = 192;
        t.ragged.min_loads = 4;
        t.features.slice_bytes = 512;
        t.features.waves = 6;
        t.features.wave_loads = 64;
        t.features.min_loads = 8;
        t.backward.slice_bytes = 256;
        t.backward.waves = 8;
        t.backward.wave_loads = 96;
        t.backward.min_loads = 4;
        t.update.slice_bytes = 256;
        t.update.waves = 8;
        t.update.wave_loads = 96;
        t.update.min_loads = 2;
        t.set_update.slice_bytes = 512;
        t.set_update.waves = 8;
        t.set_update.wave_loads = 64;
        t.set_update.min_loads = 2;
        t.sort.one_block = 2048;
        t.sort.one_cluster = 40960;
        t.sort.cluster_block_items = 512;
        t.sort.grid_block_items = 512;
        t.sort.min_items = 8;
        t.table_sort.set_keys = 200000;
        t.table_sort.lone_keys = 12000000;
        t.table_sort.feature_keys = 128;
        t.table_sort.most_tables = 16384;
        t.row_order.row_bytes = 2048;
        t.row_order.table_megabytes = 128;
        t.row_order.read_megabytes = 1000;
        t.overlap.max_keys = 1600000;
        t.overlap.max_set_keys = 600000;
        t.overlap.busy_bytes = 25165824;
        t.alignment.split_cost = 30000000;
        t.alignment.padding_cost = 2;
        t.cached_bytes = 25165824;
        t.uncached_bytes = 67108864;
        t.wide_row_bytes = 1024;
        t.finish_warps = 4224;
        t.finish_elements = 256;
        t.bag_join_warps = 2112;
        t.one_launch_items = 65536;
        return t;
      }(),
  };
  // clang-format on
  return table;
}

/// The last entry that is not newer than the device, or else the first.
inline const Tuning& tuning_for(int capability) {
  const std::vector<Tuning>& table = tuning_table();
  const auto is_older = [&](const Tuning& tuning) { return tuning.capability <= capability; };
  const auto found = std::find_if(table.rbegin(), table.rend(), is_older);
  return found != table.rend() ? *found : table.front();
}

/// Scales an entry to a GPU with that many multiprocessors.
inline Tuning fit_tuning(Tuning tuning, int multiprocessors) {
  const int used = std::min(multiprocessors, max_multiprocessors);
  const std::int64_t warps = std::int64_t{tuning.finish_warps} * used / tuning.multiprocessors;
  tuning.finish_warps = static_cast<int>(std::clamp<std::int64_t>(warps, 1, INT32_MAX));
  tuning.multiprocessors = used;
  return tuning;
}

/// The multiprocessors of the largest GPU in the table.
inline int measured_multiprocessors() {
  int most = 1;
  for (const Tuning& tuning : tuning_table()) most = std::max(most, tuning.multiprocessors);
  return most;
}

}  // namespace cuembed::detail::cuda

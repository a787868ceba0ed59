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
      {  // NVIDIA H100 80GB HBM3
          /*capability*/ 90,
          /*multiprocessors*/ 132,
          /*fixed*/ {256, 2048, 4, 8, 4, 64, 128, 4096},
          /*ragged*/ {256, 8, 192, 4},
          /*features*/ {256, 8, 64, 8},
          /*backward*/ {256, 8, 96, 4},
          /*update*/ {256, 8, 96, 2},
          /*sort*/ {2048, 40960, 512, 512, 8},
          /*overlap*/ {1600000, 25165824},
          /*cached_bytes*/ 25165824,
          /*finish_warps*/ 4224,
          /*finish_elements*/ 256,
      },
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

/// An entry, for a GPU with that many multiprocessors.
inline Tuning fit_tuning(Tuning tuning, int multiprocessors) {
  const int used = std::min(multiprocessors, max_multiprocessors);
  const std::int64_t warps = std::int64_t{tuning.finish_warps} * used / tuning.multiprocessors;
  tuning.finish_warps = static_cast<int>(std::clamp<std::int64_t>(warps, 1, INT32_MAX));
  tuning.multiprocessors = used;
  return tuning;
}

/// Those of the largest GPU that was measured.
inline int measured_multiprocessors() {
  int most = 1;
  for (const Tuning& tuning : tuning_table()) most = std::max(most, tuning.multiprocessors);
  return most;
}

}  // namespace cuembed::detail::cuda

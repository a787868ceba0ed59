// Lets one GPU run the plans of a smaller one, for testing: CUEMBED_IMITATE_GPU names the other.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "cuembed/detail/base/errors.hpp"

namespace cuembed::detail::cuda {

/// The properties of a device that launch plans depend on.
struct DeviceTraits {
  /// Ten times the major version plus the minor. Clusters and early starts need 90.
  int capability;
  int multiprocessors;
  /// The most shared memory that a block may ask for.
  int shared_bytes;
};

inline constexpr const char* imitation_variable = "CUEMBED_IMITATE_GPU";

/// The traits of the GPU called `name`, each capped at the `real` device's. A null or empty name
/// gives `real`.
inline DeviceTraits imitate(const char* name, const DeviceTraits& real) {
  if (name == nullptr || *name == '\0') return real;
  constexpr std::pair<std::string_view, DeviceTraits> known[] = {
      {"a100", {80, 108, 163 << 10}}, {"l4", {89, 58, 99 << 10}}, {"rtx4090", {89, 128, 99 << 10}}};
  for (const auto& [own_name, other] : known) {
    if (own_name != name) continue;
    return {std::min(real.capability, other.capability),
            std::min(real.multiprocessors, other.multiprocessors),
            std::min(real.shared_bytes, other.shared_bytes)};
  }
  throw std::invalid_argument(
      join_text(imitation_variable, " is '", name, "', expected a100, l4 or rtx4090"));
}

}  // namespace cuembed::detail::cuda

#pragma once

#include <vector>

#include "cuembed/detail/cuda/tuning/tuning_table.hpp"

namespace cuembed::test {

/// Changes the GPU's tuning while it lives, so that a small batch takes the way of a large one.
class ChangedTuning {
 public:
  template <class Change>
  explicit ChangedTuning(const Change& change) {
    for (detail::cuda::Tuning& tuning : detail::cuda::tuning_table()) change(tuning);
  }
  ~ChangedTuning() { detail::cuda::tuning_table().swap(before_); }

 private:
  std::vector<detail::cuda::Tuning> before_ = detail::cuda::tuning_table();
};

}  // namespace cuembed::test

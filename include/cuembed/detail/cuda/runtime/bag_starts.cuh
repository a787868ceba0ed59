// The starts of bags, for kernels that read many of them.
#pragma once

#include "cuembed/detail/cuda/runtime/warp.cuh"

namespace cuembed::detail::cuda {

/// Where fixed or CSR bags begin, read with no branch, so that several reads are in flight
/// together. It reads only the low half of an offset. A bad one gives some position up to `nnz`.
class BagStarts {
 public:
  BagStarts() = default;
  CUEMBED_HD explicit BagStarts(const Lookups& bags)
      : offsets_(static_cast<const char*>(bags.offsets_or_ids.data)),
        pitch_(bags.offsets_or_ids.is_64_bit ? 8 : 4),
        stored_(bags.layout == Layout::fixed ? 0 : bags.last_stored_offset() + 1),
        first_(bags.layout == Layout::fixed ? bags.first_position : bags.nnz),
        hotness_(bags.layout == Layout::fixed ? bags.hotness : 0),
        nnz_(bags.nnz) {}

  CUEMBED_HD const void* address(std::uint32_t bag) const {
    return offsets_ + std::uint64_t{bag} * pitch_;
  }

  /// Any number is safe, even one past the last bag.
  __device__ std::uint32_t operator[](std::uint32_t bag) const {
    const auto* const stored = static_cast<const std::uint32_t*>(address(bag));
    std::uint32_t start = first_ + bag * hotness_;
    if (bag < stored_) start = *in_global(stored);
    return smaller(start, nnz_);
  }

 private:
  const char* offsets_ = nullptr;
  std::uint32_t pitch_ = 0;
  std::uint32_t stored_ = 0;
  std::uint32_t first_ = 0;
  std::uint32_t hotness_ = 0;
  std::uint32_t nnz_ = 0;
};

}  // namespace cuembed::detail::cuda

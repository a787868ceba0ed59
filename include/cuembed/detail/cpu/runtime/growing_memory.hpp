// Host memory that grows. On Linux a large block is a mapping, whose pages move without a copy and
// take no memory until they are written.
#pragma once

#include <cstring>
#include <memory>
#include <new>

#include "cuembed/detail/base/growing_memory.hpp"
#include "cuembed/detail/cpu/runtime/context.hpp"

namespace cuembed::detail::cpu {

class HostMemory final : public GrowingMemory {
 public:
  ~HostMemory() override { release(); }

  void grow(std::size_t bytes) {
    if (bytes <= bytes_) return;
    if (!grow_mapping(bytes)) {
      void* const larger = ::operator new(bytes, alignment);
      std::memset(larger, 0, bytes);
      move_to(larger);
    }
    bytes_ = bytes;
  }

  void shrink(std::size_t bytes) noexcept override {
    bytes_ = bytes;
#if defined(MREMAP_MAYMOVE)
    const std::size_t kept = round_up(bytes + 1, page);
    if (kept < mapped_ && mremap(data_, mapped_, kept, 0) != MAP_FAILED) mapped_ = kept;
#endif
  }

 private:
  static constexpr std::align_val_t alignment{128};
  static constexpr std::size_t page = tuning::huge_page_bytes;

  /// Returns false for a block that is to stay on the heap.
  bool grow_mapping([[maybe_unused]] std::size_t bytes) {
#if defined(MREMAP_MAYMOVE)
    if (mapped_ == 0 && bytes < page) return false;
    const std::size_t length = std::max(round_up(bytes, page), mapped_);
    void* const larger = mapped_ > 0 ? mremap(data_, mapped_, length, MREMAP_MAYMOVE)
                                     : mmap(nullptr, length, PROT_READ | PROT_WRITE,
                                            MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (larger == MAP_FAILED) throw std::bad_alloc();
    // Advice for only a part would split the mapping, and mremap takes one mapping.
    madvise(larger, length, MADV_HUGEPAGE);
    if (mapped_ == 0) move_to(larger);
    data_ = larger;
    mapped_ = length;
    return true;
#else
    return false;
#endif
  }

  void move_to(void* larger) {
    if (bytes_ > 0) std::memcpy(larger, data_, bytes_);
    release();
    data_ = larger;
  }

  void release() {
#if defined(MREMAP_MAYMOVE)
    if (mapped_ > 0) return static_cast<void>(munmap(data_, mapped_));
#endif
    ::operator delete(data_, alignment);
  }

  std::size_t mapped_ = 0;
};

/// `memory` may be null.
inline void grow(CpuContext& /*context*/, std::unique_ptr<GrowingMemory>& memory,
                 std::size_t bytes) {
  if (!memory) memory = std::make_unique<HostMemory>();
  static_cast<HostMemory&>(*memory).grow(bytes);
}

inline std::shared_ptr<std::uint64_t> make_shared_word(CpuContext& /*context*/) {
  return std::make_shared<std::uint64_t>(0);
}

inline void wait_for(CpuContext& /*context*/) {}

inline void read_back(CpuContext& /*context*/, void* host, const void* from, std::size_t bytes) {
  if (bytes > 0) std::memcpy(host, from, bytes);
}

inline void zero_bytes(CpuContext& /*context*/, void* first, std::size_t bytes) {
  if (bytes > 0) std::memset(first, 0, bytes);
}

}  // namespace cuembed::detail::cpu

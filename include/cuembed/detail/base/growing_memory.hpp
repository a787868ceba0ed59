// Memory that the library owns and can enlarge. Each back end has a kind of its own.
#pragma once

#include <cstddef>

namespace cuembed::detail {

/// A back end's `grow(context, memory, bytes)` keeps the contents and adds zeros, and may move
/// them. A large block is not copied for that, so it never needs its memory twice. If there is no
/// memory left it throws `std::bad_alloc`, and the block is as it was.
class GrowingMemory {
 public:
  GrowingMemory() = default;
  GrowingMemory(const GrowingMemory&) = delete;
  GrowingMemory& operator=(const GrowingMemory&) = delete;
  virtual ~GrowingMemory() = default;

  /// It is aligned to 128 bytes.
  void* data() const { return data_; }
  std::size_t bytes() const { return bytes_; }

  /// Undoes a growth whose new bytes were never written. The rest stays where it is.
  virtual void shrink(std::size_t bytes) noexcept = 0;

 protected:
  void* data_ = nullptr;
  std::size_t bytes_ = 0;
};

}  // namespace cuembed::detail

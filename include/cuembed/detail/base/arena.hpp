// A bump allocator that lays aligned arrays out in a caller's buffer.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cuembed/detail/base/lookups.hpp"

namespace cuembed::detail {

/// An arena without a buffer only counts, so one function both sizes a layout and lays it out.
class Arena {
 public:
  static constexpr std::size_t alignment = 128;

  explicit Arena(void* buffer = nullptr) : base_(static_cast<char*>(buffer)) {
    if (base_ != nullptr) base_ += (0 - reinterpret_cast<std::uintptr_t>(base_)) % alignment;
  }

  template <class T>
  T* take(std::int64_t count) {
    T* array = base_ != nullptr ? reinterpret_cast<T*>(base_ + used_) : nullptr;
    used_ += round_up(static_cast<std::size_t>(count) * sizeof(T), alignment);
    most_used_ = std::max(most_used_, used_);
    return array;
  }

  /// What is taken between a mark and the rewind to it is handed out again.
  std::size_t mark() const { return used_; }
  void rewind(std::size_t mark) { used_ = mark; }

  /// The size of a buffer that holds what has been taken, wherever it starts.
  std::size_t bytes_needed() const { return most_used_ == 0 ? 0 : most_used_ + alignment; }

 private:
  char* base_;
  std::size_t used_ = 0;
  std::size_t most_used_ = 0;
};

/// Checks that `storage` holds what `arena` has laid out in it for `user`.
inline void check_storage(Operation operation, Buffer storage, const Arena& arena,
                          const char* user) {
  require(storage.data != nullptr && storage.bytes >= arena.bytes_needed(), operation,
          "storage has ", storage.bytes, " bytes, but ", user, " needs ", arena.bytes_needed());
}

}  // namespace cuembed::detail

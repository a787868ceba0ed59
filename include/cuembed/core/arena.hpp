// Cuts a caller's buffer into aligned arrays.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuembed/core/lookups.hpp"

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
    return array;
  }

  /// The size of a buffer that holds what has been taken, wherever it starts.
  std::size_t bytes_needed() const { return used_ == 0 ? 0 : used_ + alignment; }

 private:
  char* base_;
  std::size_t used_ = 0;
};

}  // namespace cuembed::detail

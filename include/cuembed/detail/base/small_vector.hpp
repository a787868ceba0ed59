#pragma once

#include <cstddef>
#include <vector>

namespace cuembed::detail {

/// A vector that holds its first element inline, so that a call on one table allocates nothing.
template <class T>
class SmallVector {
 public:
  SmallVector() = default;
  SmallVector(const T& only) : first_(only), size_(1) {}
  SmallVector(const std::vector<T>& all) {
    for (const T& value : all) push_back(value);
  }

  void push_back(const T& value) {
    if (size_ == 1) all_.push_back(first_);
    size_ == 0 ? void(first_ = value) : all_.push_back(value);
    ++size_;
  }

  std::size_t size() const { return size_; }
  const T* data() const { return size_ <= 1 ? &first_ : all_.data(); }
  const T* begin() const { return data(); }
  const T* end() const { return data() + size_; }
  const T& operator[](std::size_t i) const { return data()[i]; }
  T& operator[](std::size_t i) { return size_ <= 1 ? first_ : all_[i]; }

 private:
  T first_{};
  std::vector<T> all_;
  std::size_t size_ = 0;
};

}  // namespace cuembed::detail

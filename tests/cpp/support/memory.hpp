// The tests' data in the memory of either back end.
#pragma once

#include <cstddef>
#include <memory>

#include "support/data.hpp"

namespace cuembed::test {

/// Tests run on the first two. The GPU reaches the third too.
enum class Where : std::uint8_t { cpu, gpu, pinned };

class Memory {
 public:
  /// Untouched, and exactly as large as asked, so that a sanitizer sees any access past it.
  Memory(Where where, std::size_t bytes);
  /// Lies between two stretches of `guard` bytes. All of it holds a poison that reads as NaN in
  /// each float type, and as a huge number in each integer type.
  static Memory poisoned(Where where, std::size_t bytes, std::size_t guard = 256);
  /// Poisoned, at the start that leaves the library the least room once it has aligned it.
  static Memory workspace(Where where, std::size_t bytes);

  char* data() const { return allocation_.get() + guard_; }
  Buffer buffer() const { return {data(), bytes_}; }

  void write(const void* source, std::size_t bytes, std::size_t offset = 0);
  void read(void* target, std::size_t bytes, std::size_t offset = 0) const;
  /// Fails the test if a guard byte has changed.
  void check_guards() const;

 private:
  void copy(void* target, const void* source, std::size_t bytes) const;

  Where where_;
  std::size_t bytes_;
  std::size_t guard_ = 0;
  std::shared_ptr<char> allocation_;
};

class DeviceMatrix {
 public:
  /// An output, full of NaN.
  DeviceMatrix(Where where, std::int64_t rows, std::int64_t width, Format format = {});
  /// An input, with NaN in its gaps.
  DeviceMatrix(Where where, const Dense& matrix);

  /// For what is both: it starts with these values, between guard bytes.
  static DeviceMatrix guarded(Where where, const Dense& matrix);

  OutMatrix view() const;
  /// The view of a matrix of one column.
  OutFloats floats() const { return {view().data, format_.dtype}; }
  template <class T>
  Matrix<T> as() const {
    return view().as<T>();
  }

  void write(const Dense& matrix);
  /// Fails the test if anything but the matrix's own elements has been written.
  Dense read() const;

 private:
  std::size_t offset_of(std::int64_t row) const;

  std::int64_t rows_;
  std::int64_t width_;
  Format format_;
  Memory memory_;
};

class DeviceIntegers {
 public:
  /// An output, poisoned.
  DeviceIntegers(Where where, std::int64_t count, bool int64);
  DeviceIntegers(Where where, const Integers& values, bool int64);

  OutIntegers view() const;
  InIntegers input() const;
  void write(const Integers& values);
  Integers read() const;

 private:
  std::int64_t count_;
  bool int64_;
  Memory memory_;
};

struct DeviceBags {
  DeviceBags(Where where, const Batch& batch);

  DeviceIntegers indices;
  DeviceIntegers cuts;
  DeviceMatrix weights;
  Bags view;
};

}  // namespace cuembed::test

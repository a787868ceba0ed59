#include "support/memory.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <new>

#if CUEMBED_WITH_CUDA
#include "cuembed/detail/cuda/runtime/status.hpp"
#endif

namespace cuembed::test {
namespace {

using Bytes = std::vector<unsigned char>;

Bytes poison(std::size_t bytes) {
  Bytes result(bytes, 0xff);
  for (std::size_t i = 1; i < bytes; i += 2) result[i] = 0x7f;
  return result;
}

std::shared_ptr<char> allocate([[maybe_unused]] Where where, std::size_t bytes) {
#if CUEMBED_WITH_CUDA
  if (where == Where::gpu) {
    void* memory = nullptr;
    detail::cuda::check(cudaMalloc(&memory, std::max<std::size_t>(bytes, 1)), "to allocate");
    return {static_cast<char*>(memory), cudaFree};
  }
  if (where == Where::pinned) {
    void* memory = nullptr;
    detail::cuda::check(cudaMallocHost(&memory, std::max<std::size_t>(bytes, 1)), "to pin");
    return {static_cast<char*>(memory), cudaFreeHost};
  }
#endif
  constexpr std::align_val_t like_cuda{256};
  return {static_cast<char*>(operator new(bytes, like_cuda)),
          [](char* memory) { operator delete(memory, like_cuda); }};
}

Bags make_view(const Batch& batch, InIntegers indices, InIntegers cuts) {
  if (batch.layout == Bags::Layout::csr) return CsrBags{indices, batch.nnz(), cuts, batch.size};
  if (batch.layout == Bags::Layout::coo) return CooBags{indices, batch.nnz(), cuts, batch.size};
  return FixedBags{indices, batch.size, batch.size > 0 ? batch.nnz() / batch.size : 0};
}

}  // namespace

Memory::Memory(Where where, std::size_t bytes)
    : where_(where), bytes_(bytes), allocation_(allocate(where, bytes)) {}

Memory Memory::poisoned(Where where, std::size_t bytes, std::size_t guard) {
  Memory memory(where, bytes + 2 * guard);
  memory.write(poison(memory.bytes_).data(), memory.bytes_);
  memory.bytes_ = bytes;
  memory.guard_ = guard;
  return memory;
}

Memory Memory::workspace(Where where, std::size_t bytes) { return poisoned(where, bytes, 257); }

void Memory::write(const void* source, std::size_t bytes, std::size_t offset) {
  copy(data() + offset, source, bytes);
}

void Memory::read(void* target, std::size_t bytes, std::size_t offset) const {
  copy(target, data() + offset, bytes);
}

void Memory::check_guards() const {
  const Bytes expected = poison(guard_ + 1);
  for (const std::size_t start : {std::size_t{0}, guard_ + bytes_}) {
    Bytes found(guard_);
    copy(found.data(), allocation_.get() + start, guard_);
    EXPECT_TRUE(std::equal(found.begin(), found.end(), &expected[start % 2]))
        << "a write " << (start == 0 ? "before" : "after") << " a buffer of " << bytes_ << " bytes";
  }
}

void Memory::copy(void* target, const void* source, std::size_t bytes) const {
  if (bytes == 0) return;
  if (where_ == Where::cpu) std::memcpy(target, source, bytes);
#if CUEMBED_WITH_CUDA
  if (where_ != Where::cpu) {
    detail::cuda::check(cudaMemcpy(target, source, bytes, cudaMemcpyDefault), "to copy");
  }
#endif
}

DeviceMatrix::DeviceMatrix(Where where, std::int64_t rows, std::int64_t width, Format format)
    : rows_(rows),
      width_(width),
      format_(format),
      memory_(Memory::poisoned(where, offset_of(rows))) {}

DeviceMatrix::DeviceMatrix(Where where, const Dense& matrix)
    : rows_(matrix.rows),
      width_(matrix.width),
      format_(matrix.format),
      memory_(where, offset_of(rows_)) {
  write(matrix);
}

DeviceMatrix DeviceMatrix::guarded(Where where, const Dense& matrix) {
  DeviceMatrix result(where, matrix.rows, matrix.width, matrix.format);
  result.write(matrix);
  return result;
}

void DeviceMatrix::write(const Dense& matrix) {
  Bytes bytes = poison(offset_of(rows_));
  for (std::int64_t row = 0; row < rows_; ++row) {
    const OutFloats elements(bytes.data() + offset_of(row), format_.dtype);
    for (std::int64_t i = 0; i < width_; ++i) elements.set(i, matrix.at(row, i));
  }
  memory_.write(bytes.data(), bytes.size());
}

OutMatrix DeviceMatrix::view() const {
  return {memory_.data() + offset_of(0), format_.dtype, rows_, width_, width_ + format_.gap};
}

Dense DeviceMatrix::read() const {
  Bytes bytes(offset_of(rows_));
  memory_.read(bytes.data(), bytes.size());
  memory_.check_guards();
  Dense result{rows_, width_, Numbers(rows_ * width_), format_};
  const Bytes poisoned_row = poison(width_ * detail::size_of(format_.dtype));
  for (std::int64_t row = 0; row < rows_; ++row) {
    unsigned char* first = bytes.data() + offset_of(row);
    const InFloats elements(first, format_.dtype);
    for (std::int64_t i = 0; i < width_; ++i) result.at(row, i) = elements.get<double>(i);
    std::copy(poisoned_row.begin(), poisoned_row.end(), first);
  }
  EXPECT_TRUE(bytes == poison(bytes.size())) << "a write between the rows of a matrix";
  return result;
}

std::size_t DeviceMatrix::offset_of(std::int64_t row) const {
  return (format_.shift + row * (width_ + format_.gap)) * detail::size_of(format_.dtype);
}

DeviceIntegers::DeviceIntegers(Where where, std::int64_t count, bool int64)
    : count_(count), int64_(int64), memory_(Memory::poisoned(where, count * (int64 ? 8 : 4))) {}

DeviceIntegers::DeviceIntegers(Where where, const Integers& values, bool int64)
    : count_(static_cast<std::int64_t>(values.size())),
      int64_(int64),
      memory_(where, count_ * (int64 ? 8 : 4)) {
  write(values);
}

OutIntegers DeviceIntegers::view() const {
  void* data = memory_.data();
  if (int64_) return static_cast<std::int64_t*>(data);
  return static_cast<std::int32_t*>(data);
}

InIntegers DeviceIntegers::input() const {
  const void* data = memory_.data();
  if (int64_) return static_cast<const std::int64_t*>(data);
  return static_cast<const std::int32_t*>(data);
}

void DeviceIntegers::write(const Integers& values) {
  if (int64_) return memory_.write(values.data(), values.size() * 8);
  const std::vector<std::int32_t> narrow(values.begin(), values.end());
  memory_.write(narrow.data(), narrow.size() * 4);
}

Integers DeviceIntegers::read() const {
  memory_.check_guards();
  const auto read_as = [&](auto values) {
    memory_.read(values.data(), memory_.buffer().bytes);
    return Integers(values.begin(), values.end());
  };
  return int64_ ? read_as(Integers(count_)) : read_as(std::vector<std::int32_t>(count_));
}

DeviceBags::DeviceBags(Where where, const Batch& batch)
    : indices(where, batch.indices, batch.int64_indices),
      cuts(where, batch.cuts, batch.int64_cuts),
      weights(where, batch.weights.value_or(Dense{})),
      view(make_view(batch, indices.input(), cuts.input())) {
  if (batch.weights) view.weights = {weights.view().data, weights.view().dtype};
  view.padding_idx = batch.padding_idx;
  view.partial = batch.partial;
}

}  // namespace cuembed::test

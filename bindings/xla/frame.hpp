// One call from XLA: its attributes, and its buffers as our views.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "cuembed/detail/base/views.hpp"
#include "xla/abi.hpp"

namespace cuembed::python::xla {

/// An operand or a result. XLA's are dense and row-major.
class Operand {
 public:
  explicit Operand(const abi::Buffer& buffer) : buffer_(&buffer) {}

  void* data() const { return buffer_->data; }
  std::int64_t size() const;

  /// The last axis is the width.
  OutMatrix matrix() const;
  OutFloats floats() const;
  InIntegers integers() const;
  /// Of a uint8 array.
  Buffer bytes() const { return {data(), static_cast<std::size_t>(size())}; }

 private:
  const abi::Buffer* buffer_;
};

/// Hands the operands out in order, and the results too. python/cuembed/jax/_calls.py lists them.
class Frame {
 public:
  explicit Frame(const abi::CallFrame& frame) : frame_(frame) {}

  Operand operand() { return next(frame_.operands, operands_taken_); }
  Operand result() { return next(frame_.results, results_taken_); }
  /// The next of both, which XLA has put at one address.
  Operand updated();

  std::int64_t integer(std::string_view name) const;
  std::vector<double> numbers(std::string_view name) const;
  /// Empty if the call has no such attribute.
  std::vector<std::int64_t> integers(std::string_view name) const;
  std::string_view text(std::string_view name) const;

 private:
  static Operand next(const abi::Buffers& buffers, std::int64_t& taken);
  /// Null if there is none.
  const void* find(std::string_view name, abi::AttributeKind kind) const;
  const void* attribute(std::string_view name, abi::AttributeKind kind) const;

  const abi::CallFrame& frame_;
  std::int64_t operands_taken_ = 0;
  std::int64_t results_taken_ = 0;
};

}  // namespace cuembed::python::xla

#include "xla/frame.hpp"

#include <functional>
#include <numeric>
#include <stdexcept>

#include "cuembed/detail/base/errors.hpp"

namespace cuembed::python::xla {
namespace {

/// Python has checked the arguments, so these fail only for a program that another release of
/// cuembed traced.
template <class... Pieces>
[[noreturn]] void malformed(const Pieces&... pieces) {
  throw std::runtime_error(detail::join_text("cuembed.jax: the custom call ", pieces...));
}

std::int64_t product(const std::int64_t* extents, std::int64_t count) {
  return std::accumulate(extents, extents + count, std::int64_t{1}, std::multiplies<>());
}

std::string_view view(abi::Text text) { return {text.data, text.size}; }

}  // namespace

std::int64_t Operand::size() const { return product(buffer_->extents, buffer_->rank); }

OutMatrix Operand::matrix() const {
  if (buffer_->rank == 0) malformed("has a scalar in place of a matrix");
  const std::int64_t width = buffer_->extents[buffer_->rank - 1];
  return {data(), floats().dtype, product(buffer_->extents, buffer_->rank - 1), width, width};
}

OutFloats Operand::floats() const {
  switch (buffer_->element) {
    case abi::Element::f32:
      return {data(), DType::float32};
    case abi::Element::f16:
      return {data(), DType::float16};
    case abi::Element::bf16:
      return {data(), DType::bfloat16};
    case abi::Element::f64:
      return {data(), DType::float64};
    default:
      malformed("has another type in place of floats");
  }
}

InIntegers Operand::integers() const {
  if (buffer_->element == abi::Element::s64) return static_cast<const std::int64_t*>(data());
  if (buffer_->element != abi::Element::s32) malformed("has another type in place of integers");
  return static_cast<const std::int32_t*>(data());
}

Operand Frame::updated() {
  const Operand before = operand();
  const Operand after = result();
  if (after.size() > 0 && before.data() != after.data()) malformed("does not update in place");
  return after;
}

std::int64_t Frame::integer(std::string_view name) const {
  const auto* found = static_cast<const abi::Scalar*>(attribute(name, abi::AttributeKind::scalar));
  if (found->element != abi::Element::s64) malformed("has another type in ", name);
  return *static_cast<const std::int64_t*>(found->value);
}

std::vector<double> Frame::numbers(std::string_view name) const {
  const auto* found = static_cast<const abi::Numbers*>(attribute(name, abi::AttributeKind::array));
  if (found->element != abi::Element::f64) malformed("has another type in ", name);
  const auto* first = static_cast<const double*>(found->data);
  return {first, first + found->count};
}

std::vector<std::int64_t> Frame::integers(std::string_view name) const {
  const auto* found = static_cast<const abi::Numbers*>(find(name, abi::AttributeKind::array));
  if (found == nullptr) return {};
  if (found->element != abi::Element::s64) malformed("has another type in ", name);
  const auto* first = static_cast<const std::int64_t*>(found->data);
  return {first, first + found->count};
}

std::string_view Frame::text(std::string_view name) const {
  return view(*static_cast<const abi::Text*>(attribute(name, abi::AttributeKind::text)));
}

Operand Frame::next(const abi::Buffers& buffers, std::int64_t& taken) {
  if (taken == buffers.count) malformed("has too few buffers");
  return Operand(*buffers.items[taken++]);
}

const void* Frame::find(std::string_view name, abi::AttributeKind kind) const {
  const abi::Attributes& all = frame_.attributes;
  for (std::int64_t i = 0; i < all.count; ++i) {
    if (all.kinds[i] == kind && view(*all.names[i]) == name) return all.values[i];
  }
  return nullptr;
}

const void* Frame::attribute(std::string_view name, abi::AttributeKind kind) const {
  const void* const found = find(name, kind);
  if (found == nullptr) malformed("lacks the attribute ", name);
  return found;
}

}  // namespace cuembed::python::xla

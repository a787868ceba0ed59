// Turns the pointer-style API's arguments into what the engines take.
#pragma once

#include <algorithm>
#include <type_traits>

#include "cuembed/detail/base/arena.hpp"

namespace cuembed::detail::pointer_api {

/// Unsigned integers are read as the signed ones of their size.
template <class T>
auto integers(T* array) {
  using Void = std::conditional_t<std::is_const_v<T>, const void, void>;
  return UntypedIntegers<Void>(reinterpret_cast<std::make_signed_t<T>*>(array));
}

inline void check_count(Operation operation, const char* name, int count) {
  require(count >= 0, operation, name, " is ", count, ", expected 0 or more");
}

/// Describes fixed bags of `hotness` positions or, with `offsets`, CSR bags, whose index count only
/// the device knows.
inline Lookups bag_layout(Operation operation, InIntegers offsets, int batch, int hotness) {
  check_count(operation, "batch_size", batch);
  check_count(operation, "num_hots", hotness);
  const std::int64_t nnz = offsets ? INT32_MAX : std::int64_t{batch} * hotness;
  require(nnz <= INT32_MAX, operation, "a call takes fewer than 2^31 indices, got ", nnz);
  // A guess at the CSR index count, to plan by. It is at least a wave of warps' work, so that a few
  // long bags fill the GPU too.
  const std::int64_t guess = std::clamp<std::int64_t>(std::int64_t{batch} * 48, 1 << 16, INT32_MAX);

  Lookups lookups;
  lookups.layout = offsets ? Layout::csr : Layout::fixed;
  lookups.offsets_or_ids = offsets;
  lookups.partial = true;
  lookups.num_rows = INT64_MAX;
  lookups.nnz = static_cast<std::int32_t>(nnz);
  lookups.expected_nnz = static_cast<std::int32_t>(offsets ? guess : nnz);
  lookups.batch = batch;
  lookups.hotness = hotness;
  return lookups;
}

/// A caller's `work` and `lwork`.
struct Work {
  char* data;
  std::size_t* bytes;

  /// With a null `work`, stores the size needed in `lwork`; otherwise checks `lwork` against it.
  /// Returns whether the call should go on.
  bool query_or_check(const Arena& needed) const {
    constexpr Operation operation = Operation::transpose;
    require(bytes != nullptr, operation, "lwork is null");
    if (data == nullptr) *bytes = needed.bytes_needed();
    require(*bytes >= needed.bytes_needed(), operation, "lwork is ", *bytes,
            ", but the call needs ", needed.bytes_needed(), " bytes: ask with a null work");
    return data != nullptr;
  }
};

}  // namespace cuembed::detail::pointer_api

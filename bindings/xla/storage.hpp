// A transpose in a buffer that XLA may copy elsewhere between the call that makes it and those that
// read it. Its arrays begin at the storage's first multiple of 128, so they must do so at byte 0.
// XLA aligns buffers that well on the GPU, but not on the CPU.
#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <type_traits>

#include "cuembed/transpose.hpp"
#include "xla/problem.hpp"

namespace cuembed::python::xla {

/// A multiple of the GPU's alignment, as `scan` and `vmap` stack such buffers.
inline std::size_t storage_bytes(const Problem& problem) {
  const std::size_t bytes = transposed_bytes(problem.shapes(), problem.outline());
  return detail::round_up<std::size_t>(bytes, 256);
}

/// The bytes of `storage` that an arena skips.
template <class Device>
std::size_t skipped_bytes(Buffer storage) {
  const std::size_t skipped =
      (0 - reinterpret_cast<std::uintptr_t>(storage.data)) % detail::Arena::alignment;
  if (std::is_same_v<Device, Cuda> && skipped != 0) {
    throw std::runtime_error("cuembed.jax: XLA has not aligned a transpose to 128 bytes");
  }
  return skipped;
}

/// Calls `make()`, which puts a transpose in `storage`, and moves that to the start.
template <class Device, class Make>
void store_transpose(Buffer storage, const Make& make) {
  const std::size_t skipped = skipped_bytes<Device>(storage);
  make();
  auto* const first = static_cast<char*>(storage.data);
  if (skipped != 0) std::memmove(first, first + skipped, storage.bytes - skipped);
}

/// What `store_transpose` left, in place or in an aligned copy.
template <class Device>
class StoredTranspose {
 public:
  StoredTranspose(detail::Operation operation, const Problem& problem, const detail::Tables& tables,
                  Buffer storage) {
    if (skipped_bytes<Device>(storage) != 0) {
      copy_.reset(new char[storage.bytes + detail::Arena::alignment]);
      storage.data =
          std::memcpy(detail::Arena(copy_.get()).take<char>(0), storage.data, storage.bytes);
    }
    const detail::TableLookups lookups = detail::make_lookups(operation, tables, problem.outline());
    transposed_ = detail::TransposedAccess::make(
        operation, lookups.all, detail::transpose_shape(tables, lookups.output_rows()), storage,
        std::is_same_v<Device, Cuda>);
  }

  const Transposed& get() const { return transposed_; }

 private:
  std::unique_ptr<char[]> copy_;
  Transposed transposed_;
};

}  // namespace cuembed::python::xla

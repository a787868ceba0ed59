// Output rows that sums reach straight from the registers, without a trip through partial rows.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuembed/detail/cpu/reduce/partial_rows.hpp"
#include "cuembed/detail/cpu/simd/prefetch.hpp"
#include "cuembed/detail/cpu/simd/simd.hpp"
#include "cuembed/detail/engine/sinks.hpp"

namespace cuembed::detail::cpu {

/// These sinks may be given a column twice, as happens where the blocks of a tile overlap.
template <class Sink>
inline constexpr bool only_stores =
    std::is_same_v<Sink, StoreSum> || std::is_same_v<Sink, StoreMean>;

/// Stands in for `DirectRows` where all results go through partial rows.
struct NoDirectRows {
  explicit operator bool() const { return false; }
};

/// Consecutive rows of a sink's output, or none. Only the source's own type T is written like this,
/// since the inner loops would grow by a copy for each other type. Bags of one entry are 1.1 to 1.6
/// times faster for it on the Zen 3.
template <class Sink, class T>
class DirectRows {
 public:
  DirectRows() = default;

  DirectRows(const Sink& sink, std::int64_t first, int count) {
    if (sink.out.dtype != dtype_of<T>()) return;
    if constexpr (std::is_same_v<Sink, StoreSum>) {
      if (sink.accumulate) return;
    }
    constexpr std::int64_t size = sizeof(T);
    first_ = sink.out.template as<T>().row(first);
    stride_ = sink.out.stride;
    lead_bytes_ = count * stride_ * size;
  }

  explicit operator bool() const { return first_ != nullptr; }

  /// Writes a tile of a row, and prefetches the same tile for the next group of rows. A store that
  /// misses the cache holds up all the stores after it.
  template <class Math, int N, class State, int Blocks>
  void write(int row, int column, const int (&offsets)[Blocks],
             const State (&states)[Blocks]) const {
    constexpr int blocks_a_line = tuning::cache_line / (N * sizeof(T));
    T* const tile = first_ + row * stride_ + column;
    Sink sink{};
    sink.out.dtype = dtype_of<T>();
    CUEMBED_CPU_UNROLL
    for (int k = 0; k < Blocks; ++k) {
      for_each_state(states[k], [&](int i, const auto& state) {
        // If GCC sees that two blocks are adjacent, it joins their 16-bit numbers one at a time.
        sink.out.data = opaque(tile + offsets[k] + 8 * i);
        if (k % blocks_a_line == 0 && i == 0) prefetch_line(sink.out.data, lead_bytes_);
        sink.template write<Math>(0, 0, state);
      });
    }
  }

 private:
  T* first_ = nullptr;
  std::int64_t stride_ = 0;
  std::int64_t lead_bytes_ = 0;
};

}  // namespace cuembed::detail::cpu

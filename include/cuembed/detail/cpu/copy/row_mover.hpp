// The row copy's inner loop: copies one row while it prefetches another.
#pragma once

#include <cstdint>
#include <cstring>

#include "cuembed/detail/cpu/simd/prefetch.hpp"
#include "cuembed/vec.hpp"

namespace cuembed::detail::cpu {

#if defined(__GNUC__) && defined(__x86_64__) && !defined(__CUDA_ARCH__)
inline constexpr bool has_streaming_stores = true;

/// Writes 16 aligned bytes past the caches, without reading their line first.
inline void stream_16_bytes(char* to,
                            const char* from) {  // NOLINT(readability-non-const-parameter)
  using Packed = std::uint64_t __attribute__((vector_size(16), may_alias));
  Packed packed;
  std::memcpy(&packed, from, sizeof(packed));
  __asm__("movntdq %1, %0" : "=m"(*reinterpret_cast<Packed*>(to)) : "x"(packed));
}

/// Without this fence, non-temporal stores could become visible after the store that tells another
/// thread that they are done.
inline void order_streaming_stores() { __asm__ volatile("sfence" ::: "memory"); }
#else
inline constexpr bool has_streaming_stores = false;

inline void stream_16_bytes(char* to, const char* from) { std::memcpy(to, from, 16); }
inline void order_streaming_stores() {}
#endif

/// Copies up to `2 * Size` bytes, as two moves of a fixed size that may overlap.
template <int Size>
void copy_short(char* to, const char* from, std::int64_t bytes) {
  if (bytes >= Size) {
    copy_bytes<Size>(to, from);
    copy_bytes<Size>(to + bytes - Size, from + bytes - Size);
  } else if constexpr (Size > 1) {
    copy_short<Size / 2>(to, from, bytes);
  }
}

static_assert(tuning::cache_line == 64, "a line is moved in two halves of 32 bytes");

class RowMover {
 public:
  /// The output's size decides whether it is written with non-temporal stores.
  RowMover(std::int64_t rows, std::int64_t row_bytes)
      : bytes_(row_bytes),
        streams_(has_streaming_stores && row_bytes % tuning::cache_line == 0 &&
                 rows * row_bytes >= tuning::memory().streamed_bytes) {}

  /// Copies a row, and meanwhile prefetches the source row `later`, if any, and the output that
  /// follows.
  void move(char* to, const char* from, const void* later) const {
    const void* wanted = later != nullptr ? later : from;
    if (streams_ && reinterpret_cast<std::uintptr_t>(to) % 16 == 0) {
      for (std::int64_t line = 0; line < bytes_; line += tuning::cache_line) {
        prefetch_line(wanted, line);
        for (int at = 0; at < tuning::cache_line; at += 16) {
          stream_16_bytes(to + line + at, from + line + at);
        }
      }
      prefetch_line(wanted, bytes_ - 1);
    } else if (bytes_ <= tuning::cache_line) {
      prefetch_line(wanted);
      prefetch_line(wanted, bytes_ - 1);
      prefetch_line(to, tuning::store_lead_bytes);
      copy_short<32>(to, from, bytes_);
    } else {
      const auto move_line = [&](std::int64_t at) {
        prefetch_line(wanted, at);
        prefetch_line(to, at + tuning::store_lead_bytes);
        copy_bytes<32>(to + at, from + at);
        copy_bytes<32>(to + at + 32, from + at + 32);
      };
      const std::int64_t last = bytes_ - tuning::cache_line;
      for (std::int64_t at = 0; at < last; at += tuning::cache_line) move_line(at);
      move_line(last);
      prefetch_line(wanted, bytes_ - 1);
    }
  }

  /// Call it after a thread's last row.
  void finish() const {
    if (streams_) order_streaming_stores();
  }

 private:
  std::int64_t bytes_;
  bool streams_;
};

}  // namespace cuembed::detail::cpu

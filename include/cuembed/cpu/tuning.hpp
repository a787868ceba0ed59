// The numbers that the CPU engines are tuned by. Timings are from an AMD Zen 3.
#pragma once

#include <cstdint>

namespace cuembed::detail::cpu::tuning {

inline constexpr int cache_line = 64;

/// A task moves at least this many bytes, some 10 us of work, so that small calls stay on their
/// own thread. A row counts as `row_overhead_bytes` more than its size.
inline constexpr std::int64_t task_bytes = 256 << 10;
inline constexpr std::int64_t row_overhead_bytes = 64;
/// The same, for tasks that handle one index at a time.
inline constexpr std::int64_t task_indices = 16 << 10;

/// The chunks of a gather-reduce. Both numbers bound the memory and the serial work of the joins.
inline constexpr std::int64_t max_chunks = 512;
inline constexpr std::int64_t min_chunk_steps = 64;

/// Entries are decoded `window` at a time, and all their columns are reduced `block` at a time.
inline constexpr int window = 512;
inline constexpr int block = 64;

/// How far ahead of the arithmetic rows are prefetched.
inline constexpr std::int64_t prefetch_bytes = 8 << 10;
inline constexpr int max_prefetch_rows = 32;

/// A radix pass writes to 2^bits places, whose cache lines should all stay in L2.
inline constexpr int max_digit_bits = 11;

/// How long an idle worker stays awake, which bridges the gaps between the stages of a call.
inline constexpr int spin_microseconds = 100;
inline constexpr int max_threads = 1024;

}  // namespace cuembed::detail::cpu::tuning

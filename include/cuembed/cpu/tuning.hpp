// The numbers that the CPU engines are tuned by. They were chosen on two cores of an AMD Zen 3,
// with the CPU suite of benchmarks/run.py.
#pragma once

#include <cstdint>

namespace cuembed::detail::cpu::tuning {

inline constexpr int cache_line = 64;
inline constexpr std::int64_t huge_page_bytes = 2 << 20;

/// A task moves at least this many bytes, some 10 us of work, so that small calls stay on their
/// own thread. A row counts as `row_overhead_bytes` more than its size.
inline constexpr std::int64_t task_bytes = 256 << 10;
inline constexpr std::int64_t row_overhead_bytes = 64;
/// The same, for tasks that handle one index at a time.
inline constexpr std::int64_t task_indices = 16 << 10;

/// The chunks of a gather-reduce. Both numbers bound the memory and the serial work of the joins.
inline constexpr std::int64_t max_chunks = 512;
inline constexpr std::int64_t min_chunk_steps = 64;

/// Short segments are reduced in groups, whose entries and sums stay in L1. Against one segment at
/// a time, the backward of narrow rows is 1.3 to 1.5 times faster.
inline constexpr int group_entries = 64;
inline constexpr int max_group_rows = 32;
inline constexpr std::int64_t group_bytes = 8 << 10;

/// Rows are touched `burst` at a time, at least `touch_lead` ahead of their use. That gains up to a
/// third on large tables; bursts of 16 to 64 are alike.
inline constexpr int burst = 32;
inline constexpr int touch_lead = 48;
/// The entries that a thread keeps decoded.
inline constexpr int window = 512;

/// How far ahead of the arithmetic the lines of rows are prefetched. Half of either is slower.
inline constexpr std::int64_t prefetch_bytes = 8 << 10;
inline constexpr int max_prefetch_rows = 32;
/// A row that is read from end to end needs only its start prefetched.
inline constexpr std::int64_t row_lead_bytes = 512;

static_assert(max_prefetch_rows <= touch_lead && group_entries + touch_lead + burst <= window);

/// A radix pass writes to 2^bits places, whose cache lines should all stay in L2. Two passes of 10
/// bits are a fifth faster than three of 7.
inline constexpr int max_digit_bits = 11;
/// A thread's share of a digit should be some 2^bits items, or threads write to the same lines.
inline constexpr int shared_digit_slack_bits = 7;

/// How long an idle worker stays awake, which bridges the gaps between the stages of a call.
inline constexpr int spin_microseconds = 200;
inline constexpr int looks_before_yield = 1000;
inline constexpr int wakes_per_thread = 4;
inline constexpr int max_threads = 1024;

/// An update asks for this much of each row of a group, and of its state, before it starts.
inline constexpr int update_lead_columns = 256;

}  // namespace cuembed::detail::cpu::tuning

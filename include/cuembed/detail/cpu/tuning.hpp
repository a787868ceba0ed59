// The numbers that the CPU engines are tuned by. They were chosen with the CPU suite of
// benchmarks/run.py, on 2 and 16 cores of a Xeon (Sapphire Rapids) and on two each of an AMD Zen 2,
// Zen 3 and Zen 5.
#pragma once

#include <cstdint>

namespace cuembed::detail::cpu::tuning {

inline constexpr int cache_line = 64;
inline constexpr std::int64_t huge_page_bytes = 2 << 20;

// Threads.

/// A call gets a thread for each this many bytes of work, some 10 us, so that small calls stay on
/// the caller's thread. A row counts as `row_overhead_bytes` more than its size.
inline constexpr std::int64_t task_bytes = 256 << 10;
inline constexpr std::int64_t row_overhead_bytes = 64;
/// The same, for tasks that handle one index at a time.
inline constexpr std::int64_t task_indices = 16 << 10;
/// A check is less work, but it comes first and wakes the threads that the lookup will need. One
/// thread would take a fifth of a large call's time to read its indices.
inline constexpr std::int64_t checked_indices = 4 << 10;
/// A part of a set runs on one thread if that thread's fair share holds this many such parts.
inline constexpr int small_parts_per_thread = 2;

/// How long an idle worker stays awake, which bridges the gaps between the stages of a call.
inline constexpr int spin_microseconds = 200;
/// For this much of that time it does not yield. After a PyTorch operator, OpenMP's threads spin
/// for milliseconds, and a worker that yields to one of them misses the rest of the call.
inline constexpr int busy_microseconds = 100;
inline constexpr int spins_before_yield = 1000;
/// In a virtual machine a woken thread starts so late that 16 at once are 10% faster than 2.
inline constexpr int wakes_per_thread = 16;
inline constexpr int max_threads = 1024;

// The chunks of a gather-reduce. Only these numbers and `row_overhead_bytes` change its bits.

/// Less than a task, so that threads which wake late still finish together.
inline constexpr std::int64_t chunk_bytes = 64 << 10;
/// These two bound the memory and the work of joining segments that cross chunks.
inline constexpr std::int64_t max_chunks = 256;
inline constexpr std::int64_t min_chunk_steps = 64;

// The inner loops.

/// Short segments are reduced in groups, whose sums stay in L1. Against one segment
/// at a time, the backward of narrow rows is 1.3 to 1.5 times faster.
inline constexpr int min_group_entries = 8;
inline constexpr int max_group_entries = 256;
inline constexpr int max_group_rows = 32;
inline constexpr std::int64_t group_bytes = 8 << 10;
/// The blocks of 8 columns in a wide tile. 14 are no faster, and end within a cache line.
inline constexpr int wide_tile_blocks = 12;
/// A thread decodes this many entries into row addresses at a time, and buffers this many.
inline constexpr int decode_entries = 256;
inline constexpr int buffered_entries = 1024;

// Prefetching.

/// The furthest that any processor looks ahead, in rows.
inline constexpr int max_lead = 96;
inline constexpr int min_prefetch_rows = 2;
/// A table up to this size is mostly in L3. It is faster without TLB warming.
inline constexpr std::int64_t near_bytes = 32 << 20;
/// A lean loop has so few instructions for each new row that its own prefetches keep several page
/// walks going. That is a sum over rows up to this wide, which are one tile, or one in float32 or
/// AVX-512 up to the second width, in bags of this many entries on average. Wider rows are a tenth
/// faster with TLB warming on the Zen 3.
inline constexpr int lean_width = 64;
inline constexpr int lean_float_width = 512;
inline constexpr int lean_bag_entries = 4;
/// The TLB is warmed for this many rows at a time (see simd/prefetch.hpp); 16 to 64 are alike.
inline constexpr int burst = 32;
/// A row that is read from end to end needs only its start prefetched.
inline constexpr std::int64_t row_lead_bytes = 512;
/// How much of an output row is prefetched while it is reduced, and how far ahead a row copy
/// prefetches its output. Without that, the Xeon copies 2.5 times more slowly.
inline constexpr std::int64_t target_lead_bytes = 2 << 10;
inline constexpr std::int64_t store_lead_bytes = 4 << 10;
/// An update prefetches this many columns of each row of a group, and of its state.
inline constexpr int update_lead_columns = 256;

static_assert(max_group_entries + max_lead + decode_entries <= buffered_entries &&
              burst <= decode_entries);

/// How one kind of loop reads ahead.
struct Lookahead {
  /// How far ahead of the arithmetic the lines of rows are prefetched, in how many rows at most,
  /// and in how many for a table within `near_bytes`.
  std::int64_t prefetch_bytes;
  int prefetch_rows;
  int near_prefetch_rows;
  /// How many rows ahead the TLB is warmed, or 0 for never.
  int tlb_lead;
  /// The source rows of a gather-reduce's group take at most this much.
  std::int64_t group_source_bytes;
};

/// What differs from one processor's memory system to another's.
struct Memory {
  /// An array up to this size is not prefetched, which would cost a fifth of a lookup in it.
  std::int64_t cached_bytes;
  /// A row copy writes an output of this size or more past the caches.
  std::int64_t streamed_bytes;
  /// For row copies, scores and backward.
  Lookahead rows;
  /// For pooling, and for pooling whose loop is lean (see `lean_width`).
  Lookahead bags;
  Lookahead lean_bags;
  /// Whether rows are summed in AVX-512, if the processor has it.
  bool sums_in_avx512;
  /// Whether AVX2 takes a wide row in tiles of `wide_tile_blocks`.
  bool sums_in_wide_tiles = false;
};

/// The Xeon's L3 is hardly faster than its memory, so streaming 8 MB is 1.6 times faster than
/// caching it. TLB warming loses 3%. For a near table, 16 rows in flight are 5 to 15% faster than
/// more. AVX-512 makes wide float32 rows up to 15% slower.
inline constexpr Lookahead xeon_rows{16 << 10, 48, 16, 0, 16 << 10};
inline constexpr Memory xeon{1 << 20, 4 << 20, xeon_rows, xeon_rows, xeon_rows, false};

/// For all other processors, as measured on the Zen 3. There TLB warming gains 5 to 10% on large
/// tables, and 20% in pooling 16-bit rows of several tiles, but it costs a lean loop about 10%.
/// Pooling rows of 16 or 32 bytes is 1.4 times faster with 64 in flight than with 16. Groups of 32
/// kB cost 16-bit rows of 1 kB 15%. A lean loop over rows of 1 kB gains 10% from groups of 128 kB.
inline constexpr Memory general{512 << 10,
                                16 << 20,
                                {8 << 10, 32, 16, 48, 16 << 10},
                                {16 << 10, 64, 64, max_lead, 16 << 10},
                                {16 << 10, 64, 64, 0, 128 << 10},
                                true};

/// The Zen 2 stalls at a prefetch until its page walk is over. So TLB warming loses 10% in any
/// pooling, and long passes over few tiles gain: 5% from groups of 128 kB, and up to 15% from wide
/// tiles. It also loses to spread the walks over all the passes, or to prefetch whole rows at once.
inline constexpr Memory zen2{general.cached_bytes,
                             general.streamed_bytes,
                             general.rows,
                             general.lean_bags,
                             general.lean_bags,
                             false,
                             true};

inline const Memory& memory() {
#if defined(__GNUC__) && defined(__x86_64__) && !defined(__CUDA_ARCH__)
  static const Memory* const own = [] {
    __builtin_cpu_init();
    if (__builtin_cpu_is("intel") && __builtin_cpu_supports("avx512f")) return &xeon;
    return __builtin_cpu_is("amdfam17h") ? &zen2 : &general;
  }();
  return *own;
#else
  return general;
#endif
}

// The sort.

/// A radix pass writes to 2^bits destinations, whose cache lines should all stay in L2. Two passes
/// of 10 bits are a fifth faster than three of 7.
inline constexpr int max_digit_bits = 11;
/// A thread should have about 2^this items for each value of a digit, or threads write to the same
/// cache lines.
inline constexpr int shared_digit_slack_bits = 7;

}  // namespace cuembed::detail::cpu::tuning

// The CPU's gather-reduce engine.
//
// The work is cut into chunks of about equal size, which the threads share out. A cut
// moves back to the start of its segment unless that is longer than a chunk. The partial results of
// such a segment are joined afterwards, first to last. The cuts depend only on the input, and so do
// the bits of the result.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "cuembed/detail/cpu/copy/row_copy.hpp"
#include "cuembed/detail/cpu/reduce/entry_reader.hpp"
#include "cuembed/detail/cpu/runtime/shares.hpp"

namespace cuembed::detail::cpu {

struct Chunks {
  struct Boundary : Cut {
    /// How many earlier cuts split a segment.
    std::int64_t splits_before;
  };

  /// Chunk c lies between cuts c and c + 1.
  Boundary* cuts;
  std::int64_t count;
  std::int64_t splits = 0;
};

inline std::int64_t chunk_length(std::int64_t steps, std::int64_t row_bytes) {
  return std::max({tuning::chunk_bytes / row_cost(row_bytes), tuning::min_chunk_steps,
                   ceil_div(steps, tuning::max_chunks)});
}

template <class Walk>
Chunks cut_into_chunks(CpuContext& context, const Walk& walk, std::int64_t row_bytes) {
  const std::int64_t steps = walk.steps();
  const std::int64_t length = chunk_length(steps, row_bytes);
  const std::int64_t count = ceil_div(steps, length);
  Chunks chunks{context.take<Chunks::Boundary>(count + 1), count};
  std::int64_t previous = 0;
  std::int64_t guess = 0;
  for (std::int64_t chunk = 0; chunk <= count; ++chunk) {
    Cut cut = walk.cut(std::min(chunk * length, steps), guess);
    guess = 2 * cut.segment - std::exchange(previous, cut.segment);
    if (cut.entry - cut.segment_begin < length) cut.entry = cut.segment_begin;
    chunks.cuts[chunk] = {cut, chunks.splits};
    if (cut.splits_segment()) ++chunks.splits;
  }
  return chunks;
}

/// The rows that a thread reduces before it writes them.
template <class Reducer>
std::int64_t group_rows(int width) {
  return std::clamp<std::int64_t>(tuning::group_bytes / PartialRows<Reducer>::row_bytes(width), 1,
                                  tuning::max_group_rows);
}

/// The most that a `GatherReduce` on this many threads takes from its context.
template <class Reducer, class Source>
std::size_t scratch_bytes_of(std::int64_t steps, const Source& source, int threads) {
  const std::int64_t chunks = ceil_div(steps, chunk_length(steps, source.row_bytes()));
  Arena arena;
  arena.take<Chunks::Boundary>(chunks + 1);
  PartialRows<Reducer>::take(arena, 2 * chunks + threads * group_rows<Reducer>(source.width()),
                             source.width());
  arena.take<char>(source.row_bytes());
  arena.take<Shares::Share>(threads);
  return arena.bytes_needed();
}

/// The work of a gather-reduce, in bytes.
template <class Walk, class Source>
std::int64_t cost_of(const Walk& walk, const Source& source) {
  // A cost above this bound would change no choice, and one above 2^63 would wrap.
  return walk.steps() * std::min<std::int64_t>(row_cost(source.row_bytes()), 1 << 24);
}

template <class Walk, class Source, class Reducer, class Sink>
class GatherReduce {
 public:
  GatherReduce(CpuContext& context, const Walk& walk, const Source& source, const Sink& sink)
      : context_(context),
        walk_(walk),
        source_(source),
        sink_(sink),
        pace_(source, lookahead_for<Reducer>(walk, source)),
        chunks_(cut_into_chunks(context, walk, source.row_bytes())),
        threads_(context.threads_for_bytes(cost_of(walk, source))),
        group_rows_(group_rows<Reducer>(source.width())),
        rows_(Rows::take(context, 2 * chunks_.splits + threads_ * group_rows_, source.width())),
        zeros_(context.take<char>(source.row_bytes())),
        shares_(context.take<Shares::Share>(threads_), threads_, chunks_.count) {
    std::fill_n(zeros_, source.row_bytes(), 0);
  }

  template <class Math>
  void run() const {
    context_.run_tasks(threads_, [this](std::int64_t share, int thread) {
      Math::run([&] { this->template reduce_chunks<Math>(share, thread); });
    });
    if (chunks_.splits == 0) return;
    context_.run_tasks(
        chunks_.count,
        [this](std::int64_t cut, int /*thread*/) { this->template join_from<Math>(cut); },
        context_.threads_for_bytes(2 * chunks_.splits * Rows::row_bytes(source_.width())));
  }

 private:
  using Rows = PartialRows<Reducer>;
  // Only bags go to consecutive rows of the output.
  static constexpr bool may_write_directly = std::is_same_v<Walk, BagWalk> && only_stores<Sink>;
  using Direct = std::conditional_t<may_write_directly, DirectRows<Sink, typename Source::Element>,
                                    NoDirectRows>;

  // A cut that splits a segment has two carries: the partial result of the chunk before it and, if
  // the segment ends in the chunk after it, that chunk's. After all the carries comes a group of
  // rows for each thread.
  Rows carry_before(std::int64_t cut) const {
    return rows_.from(2 * chunks_.cuts[cut].splits_before);
  }
  Rows carry_after(std::int64_t cut) const { return carry_before(cut).from(1); }
  Rows own_rows(int thread) const { return rows_.from(2 * chunks_.splits + thread * group_rows_); }

  template <class Math>
  void reduce_chunks(std::int64_t share, int thread) const {
    EntryReader<Math, Walk, Source, Reducer, Direct> reader(walk_, source_, zeros_, pace_,
                                                            chunks_.cuts[chunks_.count].entry);
    shares_.work_from(share, [&](std::int64_t chunk) {
      this->template reduce_chunk<Math>(reader, chunk, thread);
    });
  }

  template <class Math, class Reader>
  void reduce_chunk(Reader& reader, std::int64_t chunk, int thread) const {
    const Cut from = chunks_.cuts[chunk];
    const Cut to = chunks_.cuts[chunk + 1];
    reader.seek(from.entry);
    std::int64_t segment = from.segment;
    if (from.splits_segment() && segment != to.segment) {
      reader.reduce_until(walk_.end_of(segment++, from.entry), carry_after(chunk));
    }
    while (segment < to.segment) {
      segment += reduce_whole<Math>(reader, segment, to.segment, own_rows(thread));
    }
    if (to.splits_segment()) reader.reduce_until(to.entry, carry_before(chunk + 1));
  }

  /// Reduces and writes a group of short segments, or one long one. Returns how many.
  template <class Math, class Reader>
  int reduce_whole(Reader& reader, std::int64_t first, std::int64_t last, const Rows& rows) const {
    const Walk walk = walk_;  // Stores cannot alias a local copy.
    const auto most = static_cast<int>(std::min(group_rows_, last - first));
    const std::int64_t base = reader.next();
    int ends[tuning::max_group_rows];
    std::uint32_t segments[tuning::max_group_rows];
    int count = walk.list_ends(first, most, base, pace_.group_entries, ends);
    if (count == 0) {
      const std::int64_t end = walk.end_of(first, base);
      reader.reduce_until(end, rows);
      segments[count++] = walk.segment_number(first, end);
    } else {
      Direct direct{};
      if constexpr (may_write_directly) direct = Direct(sink_, first, count);
      if (!direct) {
        for (int i = 0; i < count; ++i)
          segments[i] = walk.segment_number(first + i, base + ends[i]);
        prefetch_targets(segments, count, sink_);
      }
      reader.reduce_group(ends, count, rows, direct);
      if (direct) return count;
    }
    write_rows<Math>(rows, segments, count, sink_);
    return count;
  }

  /// Joins and writes the segment that this cut is the first to split, if there is one.
  template <class Math>
  void join_from(std::int64_t cut) const {
    const Cut first = chunks_.cuts[cut];
    if (!first.splits_segment()) return;
    const Cut previous = chunks_.cuts[cut - 1];
    if (previous.segment == first.segment && previous.splits_segment()) return;
    const Rows row = carry_before(cut);
    while (chunks_.cuts[cut + 1].segment == first.segment) row.merge(carry_before(++cut));
    row.merge(carry_after(cut));
    const std::uint32_t segment =
        walk_.segment_number(first.segment, walk_.end_of(first.segment, chunks_.cuts[cut].entry));
    write_rows<Math>(row, &segment, 1, sink_);
  }

  CpuContext& context_;
  Walk walk_;
  Source source_;
  Sink sink_;
  Pace pace_;
  Chunks chunks_;
  int threads_;
  std::int64_t group_rows_;
  Rows rows_;
  char* zeros_;
  Shares shares_;
};

template <class Reducer, class Walk, class Source, class Sink>
void reduce_segments(CpuContext& context, const Walk& walk, const Source& source,
                     const Sink& sink) {
  if (walk.steps() == 0) return;
  const GatherReduce<Walk, Source, Reducer, Sink> engine(context, walk, source, sink);
  with_best_math([&](auto math) { engine.template run<decltype(math)>(); });
}

inline BagWalk walk_of(const Lookups& lookups) { return {lookups}; }
inline RunWalk walk_of(const RunSegments& segments) { return {segments}; }

template <class Source, class Reducer, class Sink>
void gather_reduce(CpuContext& context, const Lookups& lookups, const Source& source,
                   Reducer /*reducer*/, const Sink& sink) {
  reduce_segments<Reducer>(context, walk_of(lookups), source, sink);
}

/// Writes all of a compressed gradient but the slots in use.
inline void frame_compressed(CpuContext& context, const RunSegments& segments) {
  const Fault fault = segments.summarize();
  if (fault.kind != FaultKind::none) throw_fault(context.operation(), fault);
  const CompressedGrad& grad = segments.grad;
  const std::int64_t used = segments.distinct_rows();
  for (std::int64_t slot = used; slot < grad.values.rows; ++slot) grad.rows.set(slot, -1);
  zero_rows(context, grad.values, used);
}

template <class Source, class Reducer, class Sink>
void gather_reduce(CpuContext& context, const RunSegments& segments, const Source& source,
                   Reducer /*reducer*/, const Sink& sink) {
  if (segments.compressed) frame_compressed(context, segments);
  reduce_segments<Reducer>(context, walk_of(segments), source, sink);
}

}  // namespace cuembed::detail::cpu

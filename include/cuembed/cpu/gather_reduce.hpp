// The gather-reduce engine.
//
// The work is cut into chunks of about equal size, which threads take as they come free. A cut
// moves back to the start of its segment unless that is longer than a chunk; the parts of such a
// segment are joined afterwards, first to last. The cuts depend only on the input, and so do the
// bits of the result.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "cuembed/cpu/partial_row.hpp"
#include "cuembed/cpu/row_copy.hpp"

namespace cuembed::detail::cpu {

struct Chunks {
  /// Chunk c lies between cuts c and c + 1.
  std::vector<Cut> cuts;
  /// For each cut, how many earlier ones split a segment.
  std::vector<std::int64_t> splits_before;
  std::int64_t splits = 0;

  std::int64_t count() const { return static_cast<std::int64_t>(cuts.size()) - 1; }
};

template <class Walk>
Chunks cut_into_chunks(const Walk& walk, std::int64_t row_bytes) {
  const std::int64_t steps = walk.steps();
  const std::int64_t length = std::max(
      {rows_per_task(row_bytes), tuning::min_chunk_steps, ceil_div(steps, tuning::max_chunks)});
  Chunks chunks;
  for (std::int64_t chunk = 0; chunk <= ceil_div(steps, length); ++chunk) {
    Cut cut = walk.cut(std::min(chunk * length, steps));
    if (cut.entry - cut.segment_begin < length) cut.entry = cut.segment_begin;
    chunks.cuts.push_back(cut);
    chunks.splits_before.push_back(chunks.splits);
    if (cut.splits_segment()) ++chunks.splits;
  }
  return chunks;
}

/// Reads the entries of a chunk in order, decoding them a window at a time.
template <class Math, class Walk, class Source, class Reducer>
class EntryReader {
 public:
  EntryReader(const Walk& walk, const Source& source, std::int64_t begin, std::int64_t end,
              std::int64_t row_bytes)
      : walk_(walk),
        source_(source),
        next_(begin),
        end_(end),
        window_begin_(begin),
        window_end_(begin),
        ahead_(prefetch_distance(row_bytes)) {}

  std::int64_t next() const { return next_; }

  /// Makes `row` the reduction of the entries up to `end`.
  void reduce_until(std::int64_t end, const PartialRow<Reducer>& row) {
    bool starts_row = true;
    do {
      if (next_ == window_end_ && next_ < end) slide_window();
      const auto count = static_cast<int>(
          std::min<std::int64_t>(std::min(end, window_end_) - next_, tuning::block));
      const Decoded* entries = window_ + (next_ - window_begin_);
      AddEntries<Math, Source, Reducer>{source_, entries, count, ahead_, starts_row}.to(row);
      next_ += count;
      starts_row = false;
    } while (next_ < end);
  }

 private:
  using Decoded = Entry<Source, Reducer>;

  void slide_window() {
    window_begin_ = next_;
    window_end_ = std::min(next_ + tuning::window, end_);
    const auto count = static_cast<int>(std::min(window_end_ + ahead_, end_) - next_);
    walk_.decode(source_, next_, count, window_);
    std::fill(window_ + count, window_ + (window_end_ - next_) + ahead_, window_[count - 1]);
  }

  const Walk& walk_;
  const Source source_;
  std::int64_t next_;
  std::int64_t end_;
  std::int64_t window_begin_;
  std::int64_t window_end_;
  int ahead_;
  Decoded window_[tuning::window + tuning::max_prefetch_rows];
};

template <class Walk, class Source, class Reducer, class Sink>
class GatherReduce {
 public:
  GatherReduce(CpuContext& context, const Walk& walk, const Source& source, const Sink& sink)
      : context_(context),
        walk_(walk),
        source_(source),
        sink_(sink),
        row_bytes_(source.width() * std::int64_t{sizeof(typename Source::Element)}),
        chunks_(cut_into_chunks(walk, row_bytes_)),
        rows_(context, 2 * chunks_.splits + context.seats(chunks_.count()), source.width()) {}

  template <class Math>
  void run() const {
    context_.run_tasks(chunks_.count(), [this](std::int64_t chunk, int seat) {
      Math::run([&] { this->template reduce_chunk<Math>(chunk, seat); });
    });
    join_split_segments<Math>();
  }

 private:
  using Row = PartialRow<Reducer>;

  // A split has two rows: the part of the segment in the chunk before it, and, if the segment ends
  // in the chunk after it, that part. Then comes a row for each thread.
  Row part_before(std::int64_t cut) const { return rows_[2 * chunks_.splits_before[cut]]; }
  Row last_part(std::int64_t cut) const { return rows_[2 * chunks_.splits_before[cut] + 1]; }
  Row own_row(int seat) const { return rows_[2 * chunks_.splits + seat]; }

  template <class Math>
  void reduce_chunk(std::int64_t chunk, int seat) const {
    const Cut from = chunks_.cuts[chunk];
    const Cut to = chunks_.cuts[chunk + 1];
    const Row own = own_row(seat);
    EntryReader<Math, Walk, Source, Reducer> reader(walk_, source_, from.entry, to.entry,
                                                    row_bytes_);
    const std::int64_t last = to.splits_segment() ? to.segment : to.segment - 1;
    for (std::int64_t segment = from.segment; segment <= last; ++segment) {
      const std::int64_t begin = reader.next();
      const bool goes_on = segment == to.segment;
      const bool is_whole = !goes_on && (segment != from.segment || !from.splits_segment());
      Row row = own;
      if (!is_whole) row = goes_on ? part_before(chunk + 1) : last_part(chunk);
      reader.reduce_until(goes_on ? to.entry : walk_.end_of(segment, begin), row);
      if (is_whole) row.template write<Math>(sink_, walk_.claim(segment, begin));
    }
  }

  template <class Math>
  void join_split_segments() const {
    for (std::int64_t cut = 1; cut < chunks_.count(); ++cut) {
      const Cut first = chunks_.cuts[cut];
      if (!first.splits_segment()) continue;
      const Row row = part_before(cut);
      while (chunks_.cuts[cut + 1].segment == first.segment) row.merge(part_before(++cut));
      row.merge(last_part(cut));
      row.template write<Math>(sink_, walk_.claim(first.segment, first.segment_begin));
    }
  }

  CpuContext& context_;
  Walk walk_;
  Source source_;
  Sink sink_;
  std::int64_t row_bytes_;
  Chunks chunks_;
  PartialRows<Reducer> rows_;
};

template <class Reducer, class Walk, class Source, class Sink>
void reduce_segments(CpuContext& context, const Walk& walk, const Source& source,
                     const Sink& sink) {
  if (walk.steps() == 0) return;
  const GatherReduce<Walk, Source, Reducer, Sink> engine(context, walk, source, sink);
  with_best_math([&](auto math) { engine.template run<decltype(math)>(); });
}

template <class Source, class Reducer, class Sink>
void gather_reduce(CpuContext& context, const Lookups& lookups, const Source& source,
                   Reducer /*reducer*/, const Sink& sink) {
  reduce_segments<Reducer>(context, BagWalk{lookups}, source, sink);
}

/// Writes all of a compressed gradient but the slots in use.
inline void frame_compressed(CpuContext& context, const RunSegments& segments) {
  const Fault fault = segments.summarize();
  if (fault.kind != FaultKind::none) throw_fault(context.operation(), fault);
  const CompressedGrad& grad = segments.grad;
  const std::int64_t used = segments.runs.summary->distinct_rows;
  for (std::int64_t slot = used; slot < grad.values.rows; ++slot) grad.rows.set(slot, -1);
  zero_rows(context, grad.values, used);
}

template <class Source, class Reducer, class Sink>
void gather_reduce(CpuContext& context, const RunSegments& segments, const Source& source,
                   Reducer /*reducer*/, const Sink& sink) {
  if (segments.compressed) frame_compressed(context, segments);
  reduce_segments<Reducer>(context, RunWalk{segments}, source, sink);
}

}  // namespace cuembed::detail::cpu

// The row copy's jobs between jagged and dense rows. Positions are 64-bit throughout.
#pragma once

#include <cstdint>

#include "cuembed/detail/base/dense.hpp"
#include "cuembed/detail/engine/row_jobs.hpp"

namespace cuembed::detail {

/// `total` rows that offsets divide into `batch` sequences. With bad offsets its answers are
/// meaningless, but all in range.
struct Sequences {
  InIntegers offsets;
  std::int32_t batch;
  std::int64_t total;

  CUEMBED_HD std::int64_t checks() const { return std::int64_t{batch} + 1; }
  CUEMBED_HD Fault fault(std::int64_t i) const {
    return offset_fault(offsets, i, batch, total, false);
  }

  CUEMBED_HD std::int64_t begin_of(std::int64_t sequence) const {
    return smaller(larger<std::int64_t>(offsets[sequence], 0), total);
  }

  /// Finds the sequence of a row. Given the sequence of an `earlier` row, it searches exponentially
  /// from there, which takes a single probe if the row is in that sequence too.
  CUEMBED_HD std::int32_t find(std::int64_t row, std::int64_t earlier) const {
    if (offsets.is_64_bit)
      return find_in(static_cast<const std::int64_t*>(offsets.data), row, earlier);
    return find_in(static_cast<const std::int32_t*>(offsets.data), row, earlier);
  }

 private:
  template <class Offset>
  CUEMBED_HD std::int32_t find_in(const Offset* begins, std::int64_t row,
                                  std::int64_t earlier) const {
    auto first = static_cast<std::uint32_t>(larger<std::int64_t>(earlier, 0));
    std::uint32_t count = batch - first;
    if (earlier != no_key) {
      std::uint32_t step = 1;
      for (; step < count && begins[first + step] <= row; step *= 2) {
        first += step;
        count -= step;
      }
      count = smaller(count, step);
    }
    first += last_where(count, [&](std::uint32_t i) { return begins[first + i] <= row; });
    return static_cast<std::int32_t>(first);
  }
};

inline int access_width(const InDense& dense) {
  InMatrix across = dense.first;
  across.stride = dense.batch_stride;
  return smaller(access_width(dense.first), access_width(across));
}

/// The dense step at which a sequence of `rows` starts. It is negative if its first rows are cut.
CUEMBED_HD std::int64_t first_step(Window window, std::int64_t rows, std::int64_t length) {
  const bool ends_at_end =
      rows > length ? window.keep == Keep::last : window.padding_side == PaddingSide::left;
  return ends_at_end ? length - rows : 0;
}

/// Row copy: dense to jagged. The key of a jagged row is its sequence.
struct Unpad {
  Sequences sequences;
  InDense dense;
  Window window;

  int access_width() const { return detail::access_width(dense); }
  CUEMBED_HD static std::uint64_t fill() { return 0; }
  CUEMBED_HD std::int64_t checks() const { return sequences.checks(); }
  CUEMBED_HD Fault fault(std::int64_t i) const { return sequences.fault(i); }

  CUEMBED_HD std::int64_t read(std::int64_t row, std::int64_t earlier) const {
    return sequences.find(row, earlier);
  }

  template <class Report>
  CUEMBED_HD const void* locate(std::int64_t row, std::int64_t sequence,
                                const Report& /*report*/) const {
    const std::int64_t begin = sequences.begin_of(sequence);
    std::int64_t step = row - begin;
    // The default window needs no length, which spares it the load of a second offset.
    if (window.keep != Keep::first || window.padding_side != PaddingSide::right) {
      const std::int64_t end =
          sequences.begin_of(smaller<std::int64_t>(sequence + 1, sequences.batch));
      step += first_step(window, end - begin, dense.first.rows);
    }
    const bool is_there = sequence < sequences.batch && step >= 0 && step < dense.first.rows;
    return is_there ? dense.row(sequence, step) : nullptr;
  }
};

/// `Unpad` with each row's sequence given in `ids`, which must agree with the offsets.
struct UnpadByIds : Unpad {
  InIntegers ids;

  CUEMBED_HD std::int64_t read(std::int64_t row, std::int64_t /*earlier*/) const {
    return ids[row];
  }

  template <class Report>
  CUEMBED_HD const void* locate(std::int64_t row, std::int64_t id, const Report& report) const {
    if (is_right(row, id)) return Unpad::locate(row, id, report);
    report(id_fault(row, id));
    return nullptr;
  }

  CUEMBED_HD bool is_right(std::int64_t row, std::int64_t id) const {
    const bool in_batch = id >= 0 && id < sequences.batch;
    // Both loads are safe and need no branch, so that those of several rows are in flight together.
    const std::int64_t begin = sequences.offsets[in_batch ? id : 0];
    const std::int64_t end = sequences.offsets[in_batch ? id + 1 : 0];
    return begin <= row && row < end;
  }

  /// The offsets are to blame if they are bad around the id's sequence.
  CUEMBED_HD Fault id_fault(std::int64_t row, std::int64_t id) const {
    if (id < 0 || id >= sequences.batch) return {FaultKind::bag_id, id, row, sequences.batch};
    for (std::int64_t i = id; i <= id + 1; ++i) {
      if (fault(i).kind != FaultKind::none) return fault(i);
    }
    return {FaultKind::wrong_bag_id, id, row, sequences.find(row, no_key)};
  }
};

/// The rows of a dense array, one sequence after another, as the row copy's output.
struct DenseRows {
  OutDense dense;
  DType dtype = dense.first.dtype;
  Divisor length = Divisor(dense.first.rows);
};

CUEMBED_HD std::int64_t row_count(const DenseRows& out) {
  return out.dense.batch * out.dense.first.rows;
}
CUEMBED_HD std::int64_t row_bytes(const DenseRows& out) { return row_bytes(out.dense.first); }
inline int access_width(const DenseRows& out) { return access_width(InDense(out.dense)); }

CUEMBED_HD char* row_address(const DenseRows& out, std::int64_t row) {
  const std::int64_t sequence = quotient(row, out.length);
  return out.dense.row(sequence, row - sequence * out.length.value());
}

/// Row copy: jagged to dense. The key of a dense row is its jagged row, or `no_key` for padding.
struct Pad {
  Sequences sequences;
  InMatrix values;
  Divisor length;
  std::uint64_t pattern;
  Window window;

  int access_width() const { return detail::access_width(values); }
  CUEMBED_HD std::uint64_t fill() const { return pattern; }
  CUEMBED_HD std::int64_t checks() const { return sequences.checks(); }
  CUEMBED_HD Fault fault(std::int64_t i) const { return sequences.fault(i); }

  CUEMBED_HD std::int64_t read(std::int64_t i, std::int64_t /*earlier*/) const {
    const std::int64_t sequence = quotient(i, length);
    const std::int64_t begin = sequences.begin_of(sequence);
    const std::int64_t end = sequences.begin_of(sequence + 1);
    const std::int64_t step = i - sequence * length.value();
    const std::int64_t row = begin + step - first_step(window, end - begin, length.value());
    return row >= begin && row < end ? row : no_key;
  }

  template <class Report>
  CUEMBED_HD const void* locate(std::int64_t /*i*/, std::int64_t row,
                                const Report& /*report*/) const {
    return row != no_key ? row_address(values, row) : nullptr;
  }
};

}  // namespace cuembed::detail

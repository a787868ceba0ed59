#pragma once

#include <cstdlib>

#include "cuembed/detail/base/checks.hpp"
#include "cuembed/detail/engine/jagged_jobs.hpp"
#include "cuembed/detail/ops/backends.hpp"
#include "cuembed/detail/ops/declarations.hpp"

namespace cuembed::detail {

inline Sequences make_sequences(Operation operation, InIntegers offsets, std::int64_t batch,
                                std::int64_t total) {
  require(batch >= 0 && batch < INT32_MAX, operation, "there are ", batch,
          " sequences, expected 0 to 2^31 - 2");
  require(total >= 0, operation, "there are ", total, " rows");
  require(static_cast<bool>(offsets), operation, "offsets is null");
  return {offsets, static_cast<std::int32_t>(batch), total};
}

inline Region region(const Sequences& sequences) {
  return region("offsets", sequences.offsets, sequences.checks());
}

/// With uneven steps, each sequence counts as one stretch, gaps and all.
inline Region region(const InDense& dense) {
  InMatrix rows = dense.first;
  if (dense.batch <= 1 || rows.rows == 0 || dense.batch_stride == rows.rows * rows.stride) {
    rows.rows *= dense.batch;
    return region("dense", rows);
  }
  const Region first = region("dense", rows);
  const std::int64_t pitch = dense.batch_stride * size_of(rows.dtype);
  return {first.name, first.first + smaller<std::int64_t>((dense.batch - 1) * pitch, 0),
          dense.batch, first.end() - first.first, std::abs(pitch)};
}

/// Checks what the two directions share.
inline void check_conversion(Operation operation, const InDense& dense, InMatrix values,
                             Window window) {
  require(window.keep <= Keep::last && window.padding_side <= PaddingSide::left, operation,
          "the window has an unknown keep or padding_side");
  InMatrix first = dense.first;
  require(first.rows >= 0 && first.rows <= INT32_MAX, operation, "dense has length ", first.rows,
          ", expected 0 to 2^31 - 1");
  if (dense.batch == 0) first.rows = 0;
  check_input(operation, "dense", first);
  check_shape(operation, "values", values, values.rows, first.width);
  require(values.dtype == first.dtype, operation, "values and dense have different types");
}

inline void check_rows_apart(Operation operation, const InDense& dense) {
  const InMatrix first = dense.first;
  const std::int64_t step = std::abs(first.stride);
  const std::int64_t batch_step = std::abs(dense.batch_stride);
  const auto clears = [](std::int64_t count, std::int64_t distance, std::int64_t extent) {
    return count <= 1 || distance >= extent;
  };
  const bool is_batch_major =
      clears(first.rows, step, first.width) &&
      clears(dense.batch, batch_step, (first.rows - 1) * step + first.width);
  const bool is_time_major = clears(dense.batch, batch_step, first.width) &&
                             clears(first.rows, step, (dense.batch - 1) * batch_step + first.width);
  require(is_batch_major || is_time_major || dense.batch == 0 || first.rows == 0, operation,
          "the rows of dense overlap: its strides are ", dense.batch_stride, " and ", first.stride,
          " and its width ", first.width);
}

template <class Device>
void run_dense_to_jagged(const Device& device, const InDense& dense, InIntegers offsets,
                         OutMatrix values, InIntegers bag_ids, const Window& window) {
  constexpr Operation operation = Operation::dense_to_jagged;
  const Sequences sequences = make_sequences(operation, offsets, dense.batch, values.rows);
  check_conversion(operation, dense, values, window);
  check_output(operation, "values", values, values.rows, values.width);
  for (const Region& input :
       {region(dense), region(sequences), region("bag_ids", bag_ids, values.rows)}) {
    check_apart(operation, region("values", values), input);
  }

  Context<Device> context(device, operation);
  if (!bag_ids) return copy_rows(context, Unpad{sequences, dense, window}, values);
  const UnpadByIds job{{sequences, dense, window}, bag_ids};
  if constexpr (!Context<Device>::on_gpu) {
    run_checks(context, sequences);
    check_range(
        context, 0, values.rows, [&](std::int64_t row) { return !job.is_right(row, bag_ids[row]); },
        [&](std::int64_t row) { return job.id_fault(row, bag_ids[row]); });
  }
  copy_rows(context, job, values);
}

template <class Device>
void run_jagged_to_dense(const Device& device, InMatrix values, InIntegers offsets,
                         const OutDense& dense, std::uint64_t pad, const Window& window) {
  constexpr Operation operation = Operation::jagged_to_dense;
  const Sequences sequences = make_sequences(operation, offsets, dense.batch, values.rows);
  check_conversion(operation, dense, values, window);
  check_rows_apart(operation, dense);
  check_apart(operation, region(dense), region("values", values));
  check_apart(operation, region(dense), region(sequences));

  Context<Device> context(device, operation);
  const DenseRows out{dense};
  copy_rows(context, Pad{sequences, values, out.length, pad, window}, out);
}

/// Call i checks offset i, and writes `rows_each` ids, between which `lanes` calls take turns.
template <int lanes, class Report>
struct WriteBagIds {
  static constexpr std::int64_t rows_each = 8;

  Sequences sequences;
  Report report;
  OutIntegers ids;

  std::int64_t calls() const {
    return larger(ceil_div<std::int64_t>(sequences.total, lanes * rows_each) * lanes,
                  sequences.checks());
  }

  CUEMBED_HD void operator()(std::int32_t i) const {
    std::int64_t row = std::int64_t{i / lanes} * lanes * rows_each + i % lanes;
    std::int64_t sequence = no_key;
    for (int turn = 0; turn < rows_each && row < sequences.total; ++turn, row += lanes) {
      sequence = sequences.find(row, sequence);
      ids.set(row, sequence);
    }
    if (i < sequences.checks()) report(sequences.fault(i));
  }
};

template <class Device>
void run_bag_ids(const Device& device, InIntegers offsets, std::int64_t batch, OutIntegers ids,
                 std::int64_t total) {
  using Ctx = Context<Device>;
  constexpr Operation operation = Operation::bag_ids;
  const Sequences sequences = make_sequences(operation, offsets, batch, total);
  require(total < std::int64_t{1} << 33, operation, "a call takes fewer than 2^33 rows, got ",
          total);
  require(ids || total == 0, operation, "ids is null");
  check_apart(operation, region("ids", ids, total), region(sequences));

  Ctx context(device, operation);
  if constexpr (!Ctx::on_gpu) run_checks(context, sequences);
  // A warp's stores must lie side by side.
  const WriteBagIds<Ctx::on_gpu ? 32 : 1, decltype(context.report)> write{sequences, context.report,
                                                                          ids};
  for_each(context, write.calls(), write);
}

}  // namespace cuembed::detail

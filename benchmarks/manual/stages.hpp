// Runs, checks and times the three stages on one machine.
#pragma once

#include <cstdint>
#include <functional>
#include <numeric>
#include <optional>
#include <vector>

#include "arrays.hpp"
#include "cuembed/cuembed.hpp"
#include "flags.hpp"
#include "reference.hpp"
#include "report.hpp"
#include "workload.hpp"

using Stage = std::function<void()>;

/// Reads 256 MB, as a forward: a memset would leave the cache full of lines to write back. On a GPU
/// it also keeps the device busy while the host queues the stage behind it.
template <class Machine>
Stage make_cache_clearer(Machine& machine) {
  constexpr std::int64_t batch = 2048;
  constexpr std::int64_t hotness = 256;
  constexpr std::int64_t width = 128;
  std::vector<std::int32_t> every_row(batch * hotness);
  std::iota(every_row.begin(), every_row.end(), 0);
  const cuembed::FixedBags bags(upload<std::int32_t>(machine, every_row), batch, hotness);
  const auto table = make_matrix<float>(machine, bags.nnz(), width, 1);
  const auto out = make_matrix<float>(machine, batch, width);
  const auto device =
      machine.device(cuembed::forward_scratch_bytes(table, bags, cuembed::Mode::sum));
  return [=] { cuembed::forward(device, table, bags, cuembed::Mode::sum, out); };
}

template <class Machine, class T, class Index>
class Stages {
 public:
  explicit Stages(Machine& machine) : machine_(machine) {
    fill_matrix(machine_, table_, work_.table);
    if (FLAGS_weighted_sum) bags_.weights = upload<T>(machine_, work_.weights);
    if (FLAGS_clear_caches) clear_caches_ = make_cache_clearer(machine_);
  }

  void run() {
    say(Machine::name() + ": " + std::to_string(work_.nnz()) + " lookups of " +
        std::to_string(work_.distinct_rows) + " distinct rows");
    forward();
    if (FLAGS_forward_only) return;
    if (FLAGS_check_result) sorted_.emplace(work_);
    backward(transpose());
  }

 private:
  static constexpr cuembed::Mode mode = cuembed::Mode::sum;

  cuembed::Bags upload_bags() {
    const Index* indices = upload<Index>(machine_, work_.indices);
    if (!FLAGS_csr_input) return cuembed::FixedBags(indices, FLAGS_batch_size, FLAGS_hotness);
    const std::int32_t* offsets = upload<std::int32_t>(machine_, work_.offsets);
    return cuembed::CsrBags(indices, work_.nnz(), offsets, FLAGS_batch_size);
  }

  cuembed::Matrix<T> make_rows(std::int64_t rows, int byte = 0xff) {
    return make_matrix<T>(machine_, rows, FLAGS_embed_width, byte);
  }

  /// Of a stage that gathers `distinct` rows, each as often as it is named, and writes `written`.
  Traffic traffic(std::int64_t distinct, std::int64_t written) const {
    const auto row_bytes = static_cast<double>(FLAGS_embed_width * sizeof(T));
    return {row_bytes * static_cast<double>(work_.nnz() + written),
            row_bytes * static_cast<double>(distinct + written)};
  }

  void measure(const char* name, Traffic bytes, const Stage& stage, const Stage& check) {
    machine_.milliseconds(stage);
    if (FLAGS_check_result) check();
    double elapsed = 0;
    if (FLAGS_clear_caches) {
      for (std::int64_t i = 0; i < FLAGS_iterations; ++i) {
        clear_caches_();
        elapsed += machine_.milliseconds(stage);
      }
    } else {
      elapsed = machine_.milliseconds([&] {
        for (std::int64_t i = 0; i < FLAGS_iterations; ++i) stage();
      });
    }
    report(name, elapsed, bytes);
  }

  void forward() {
    const auto out = make_rows(FLAGS_batch_size);
    const auto device = machine_.device(cuembed::forward_scratch_bytes(table_, bags_, mode));
    const auto sums = FLAGS_fp16_math ? cuembed::Sums::table_type : cuembed::Sums::wide;
    measure(
        "forward", traffic(work_.distinct_rows, out.rows),
        [&] { cuembed::forward(device, table_, bags_, mode, out, sums); },
        [&] { check_forward(work_, read_rows(machine_, out)); });
  }

  cuembed::Transposed transpose() {
    const std::int64_t nnz = work_.nnz();
    const std::size_t storage_bytes = cuembed::transposed_bytes(bags_, mode);
    const cuembed::Buffer storage{machine_.allocate(storage_bytes), storage_bytes};
    const auto device = machine_.device(cuembed::transpose_scratch_bytes(bags_, mode));
    const std::size_t entry_bytes = sizeof(Index) + (FLAGS_weighted_sum ? sizeof(T) : 0);
    const auto bytes = static_cast<double>(nnz * entry_bytes + storage_bytes);
    cuembed::Transposed t;
    measure(
        "transpose", {bytes, bytes},
        [&] { t = cuembed::transpose(device, bags_, table_.rows, mode, storage); },
        [&] {
          auto* rows = make_array<Index>(machine_, nnz);
          auto* bag_ids = make_array<Index>(machine_, nnz);
          cuembed::to_coo(device, t, rows, bag_ids);
          sorted_.value().check_transpose(download<std::int64_t>(machine_, rows, nnz),
                                          download<std::int64_t>(machine_, bag_ids, nnz));
        });
    return t;
  }

  void backward(const cuembed::Transposed& t) {
    const auto grad_output = make_rows(FLAGS_batch_size);
    fill_matrix(machine_, grad_output, work_.grad_output);
    const auto device = machine_.device(cuembed::backward_scratch_bytes(grad_output, work_.nnz()));
    const bool accumulates = !FLAGS_compressed_grad && FLAGS_skip_grad_init;
    const auto grad = make_rows(FLAGS_compressed_grad ? work_.distinct_rows : table_.rows,
                                accumulates ? 0 : 0xff);
    auto* rows = make_array<Index>(machine_, work_.distinct_rows);

    const auto stage = [&] {
      if (FLAGS_compressed_grad) {
        cuembed::backward_compressed(device, grad_output, t, {rows, grad});
      } else if (accumulates) {
        cuembed::backward_accumulate(device, grad_output, t, grad);
      } else {
        cuembed::backward(device, grad_output, t, grad);
      }
    };
    const auto check = [&] {
      const RowReader values = read_rows(machine_, grad);
      if (!FLAGS_compressed_grad) return sorted_.value().check_full_gradient(values);
      sorted_.value().check_compressed_gradient(download<std::int64_t>(machine_, rows, grad.rows),
                                                values);
    };
    const std::int64_t written = accumulates ? work_.distinct_rows : grad.rows;
    measure("backward", traffic(grad_output.rows, written), stage, check);
  }

  Machine& machine_;
  // First, so that a table too large for the machine fails at once.
  cuembed::Matrix<T> table_ = make_rows(FLAGS_num_categories);
  Workload work_ = make_workload();
  cuembed::Bags bags_ = upload_bags();
  Stage clear_caches_;
  std::optional<SortedEntries> sorted_;
};

#include "reference.hpp"

#include <algorithm>
#include <cmath>
#include <sstream>
#include <stdexcept>

#include "flags.hpp"

namespace {

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  message << "wrong result: ";
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

double rounding_unit(bool is_half) { return is_half ? 0x1p-11 : 0x1p-24; }

class RowSum {
 public:
  void add(const float* row, double weight) {
    for (std::size_t i = 0; i < sums_.size(); ++i) {
      sums_[i] += weight * row[i];
      sizes_[i] += std::abs(weight * row[i]);
    }
    ++terms_;
  }

  /// Allows one rounding of the result, and rounding errors of the sum that add up at random.
  void check(const char* name, std::int64_t row, const float* found, bool sums_in_half) const {
    const double of_result = rounding_unit(FLAGS_half_embedding_type);
    const double of_terms = rounding_unit(sums_in_half) * (8 + std::sqrt(terms_));
    const double underflow = FLAGS_half_embedding_type ? 0x1p-24 * std::sqrt(terms_) : 0;
    for (std::size_t i = 0; i < sums_.size(); ++i) {
      const double allowed = of_result * std::abs(sums_[i]) + of_terms * sizes_[i] + underflow;
      if (std::abs(found[i] - sums_[i]) <= allowed) continue;
      fail(name, " has ", found[i], " at row ", row, ", column ", i, ", expected ", sums_[i]);
    }
  }

 private:
  std::vector<double> sums_ = std::vector<double>(FLAGS_embed_width);
  std::vector<double> sizes_ = sums_;
  double terms_ = 0;
};

float weight_at(const Workload& work, std::int32_t position) {
  return work.weights.empty() ? 1 : work.weights[position];
}

}  // namespace

void check_forward(const Workload& work, const RowReader& out) {
  for (std::int32_t bag = 0; bag < FLAGS_batch_size; ++bag) {
    RowSum sum;
    for (std::int32_t at = work.offsets[bag]; at < work.offsets[bag + 1]; ++at) {
      sum.add(work.table.row(work.indices[at]), weight_at(work, at));
    }
    sum.check("the output", bag, out(bag), FLAGS_half_embedding_type && FLAGS_fp16_math);
  }
}

SortedEntries::SortedEntries(const Workload& work) : work_(work) {
  for (std::int32_t bag = 0; bag < FLAGS_batch_size; ++bag) {
    for (std::int32_t at = work.offsets[bag]; at < work.offsets[bag + 1]; ++at) {
      entries_.push_back({work.indices[at], bag, weight_at(work, at)});
    }
  }
  std::stable_sort(entries_.begin(), entries_.end(),
                   [](const Entry& a, const Entry& b) { return a.row < b.row; });
}

void SortedEntries::check_transpose(const std::vector<std::int64_t>& rows,
                                    const std::vector<std::int64_t>& bags) const {
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    if (rows[i] == entries_[i].row && bags[i] == entries_[i].bag) continue;
    fail("entry ", i, " of the transpose is row ", rows[i], " of bag ", bags[i], ", expected row ",
         entries_[i].row, " of bag ", entries_[i].bag);
  }
}

void SortedEntries::check_full_gradient(const RowReader& grad) const {
  std::size_t entry = 0;
  for (std::int64_t row = 0; row < FLAGS_num_categories; ++row) {
    entry = check_row(entry, row, grad(row));
  }
}

void SortedEntries::check_compressed_gradient(const std::vector<std::int64_t>& rows,
                                              const RowReader& grad) const {
  std::size_t entry = 0;
  for (std::int64_t slot = 0; slot < work_.distinct_rows; ++slot) {
    const std::int64_t row = entries_[entry].row;
    if (rows[slot] != row) fail("slot ", slot, " names row ", rows[slot], ", expected ", row);
    entry = check_row(entry, row, grad(slot));
  }
}

std::size_t SortedEntries::check_row(std::size_t entry, std::int64_t row,
                                     const float* found) const {
  RowSum sum;
  for (; entry < entries_.size() && entries_[entry].row == row; ++entry) {
    sum.add(work_.grad_output.row(entries_[entry].bag), entries_[entry].weight);
  }
  sum.check("the gradient", row, found, false);
  return entry;
}

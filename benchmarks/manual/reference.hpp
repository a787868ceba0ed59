// Compares results with float64 sums. Each check throws `std::runtime_error` at a wrong number.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "workload.hpp"

/// Gives a row of a result. Rows are asked for in order, and a pointer lasts until the next call.
using RowReader = std::function<const float*(std::int64_t row)>;

void check_forward(const Workload& work, const RowReader& out);

/// The entries of a batch, sorted by row and stable in the input order.
class SortedEntries {
 public:
  explicit SortedEntries(const Workload& work);

  void check_transpose(const std::vector<std::int64_t>& rows,
                       const std::vector<std::int64_t>& bags) const;
  void check_full_gradient(const RowReader& grad) const;
  void check_compressed_gradient(const std::vector<std::int64_t>& rows,
                                 const RowReader& grad) const;

 private:
  struct Entry {
    std::int64_t row;
    std::int32_t bag;
    float weight;
  };

  /// Checks that `found` is the gradient of `row`, and returns the first entry after that row's.
  std::size_t check_row(std::size_t entry, std::int64_t row, const float* found) const;

  const Workload& work_;
  std::vector<Entry> entries_;
};

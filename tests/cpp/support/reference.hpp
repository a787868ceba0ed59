// The operations as plain float64 loops, and the comparison of a result with them.
#pragma once

#include <gtest/gtest.h>

#include "support/data.hpp"

namespace cuembed::test {

/// An index that takes part: not padding, not bad, and inside a bag.
struct Entry {
  std::int64_t position;
  std::int64_t row;
  std::int64_t bag;
  /// What the row is multiplied by: its weight, in a mean over the bag's total.
  double factor;
  /// The total of the weights in its bag.
  double total;
};

/// Exact sums, and for each the total size and the number of its terms, which bound its error.
struct Expected {
  Dense exact;
  Dense magnitude = exact;
  Dense terms = exact;

  void add(std::int64_t row, std::int64_t column, double term);
  /// Only these rows, in this order.
  Expected select(const Integers& rows) const;
};

namespace reference {

/// In the order of the input.
std::vector<Entry> entries(const Batch& batch, Mode mode, std::int64_t num_rows);
/// The rows that the batch names, ascending.
Integers distinct_rows(const Batch& batch, std::int64_t num_rows);

Expected forward(const Dense& table, const Batch& batch, Mode mode);
/// The table gives the gradient its shape and, for `Mode::max`, the winners.
Expected backward(const Dense& grad_output, const Dense& table, const Batch& batch, Mode mode);
Expected weights_grad(const Dense& grad_output, const Dense& table, const Batch& batch, Mode mode);

}  // namespace reference

/// Whether `result` is the expected sums, run in the type that `source` is summed in (float32 but
/// for float64) and rounded once to the result's type. The bound holds for any order of
/// summation, so only float64 shows one lost term among thousands.
testing::AssertionResult matches(const Dense& result, const Expected& expected, DType source);

}  // namespace cuembed::test

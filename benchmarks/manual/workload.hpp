// The random input that the flags describe, on the host.
#pragma once

#include <cstdint>
#include <vector>

/// A matrix of any size whose elements repeat after a prime number of them, so that it can be
/// filled by copying and no two rows near each other are alike.
struct RepeatingMatrix {
  static constexpr std::int64_t period = 1'000'003;

  /// One period and one row more.
  std::vector<float> values;
  std::int64_t width = 0;

  const float* row(std::int64_t index) const { return values.data() + index * width % period; }
};

/// Every number is exact in the element type.
struct Workload {
  RepeatingMatrix table;
  RepeatingMatrix grad_output;
  std::vector<std::int64_t> indices;
  /// For fixed bags too.
  std::vector<std::int32_t> offsets;
  /// Empty without --weighted_sum.
  std::vector<float> weights;
  std::int64_t distinct_rows = 0;

  std::int64_t nnz() const { return static_cast<std::int64_t>(indices.size()); }
};

Workload make_workload();

// The tests' inputs and results, as plain values on the host.
#pragma once

#include <cstdint>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "cuembed/detail/base/bags.hpp"

namespace cuembed::test {

using Integers = std::vector<std::int64_t>;
using Numbers = std::vector<double>;

inline constexpr DType all_dtypes[] = {DType::float32, DType::float16, DType::bfloat16,
                                       DType::float64};
inline constexpr Mode all_modes[] = {Mode::sum, Mode::mean, Mode::max, Mode::concat};
inline constexpr Bags::Layout all_layouts[] = {Bags::Layout::fixed, Bags::Layout::csr,
                                               Bags::Layout::coo};

/// How a matrix lies in memory.
struct Format {
  DType dtype = DType::float32;
  /// Unused elements after each row, and before the first.
  std::int64_t gap = 0;
  std::int64_t shift = 0;
};

struct Dense {
  std::int64_t rows = 0;
  std::int64_t width = 0;
  Numbers values = Numbers(rows * width);
  Format format = {};

  double& at(std::int64_t row, std::int64_t column) { return values[row * width + column]; }
  double at(std::int64_t row, std::int64_t column) const { return values[row * width + column]; }
};

struct Batch {
  Bags::Layout layout = Bags::Layout::fixed;
  Integers indices;
  /// CSR offsets or COO bag ids.
  Integers cuts;
  std::int64_t size = 0;
  std::optional<Dense> weights = {};
  std::optional<std::int64_t> padding_idx = {};
  bool partial = false;
  bool int64_indices = false;
  bool int64_cuts = false;

  std::int64_t nnz() const { return static_cast<std::int64_t>(indices.size()); }
  std::int64_t output_rows(Mode mode) const { return mode == Mode::concat ? nnz() : size; }
};

/// A matrix in which one number stands for each whole row.
Dense rows_of(const Numbers& rows, std::int64_t width = 4, Format format = {});
/// Six rows, of which row r holds r + 1.
Dense counting_table(std::int64_t width = 4, Format format = {});
/// Numbers between -1 and 1 that the format holds exactly.
Dense random_matrix(std::int64_t rows, std::int64_t width, Format format = {}, unsigned seed = 1);
/// Matrices of several types and widths, whose sums are exact in float32 in any order.
std::vector<Dense> small_integers(std::int64_t rows);

Batch fixed_bags(const Integers& indices, std::int64_t size);
Batch one_bag(const Integers& indices);
Batch csr_bags(const Integers& indices, const Integers& offsets);
Batch coo_bags(const Integers& indices, const Integers& bag_ids, std::int64_t size);
Batch weighted(Batch batch, const Numbers& weights);

/// Skewed indices; in CSR and COO, many bags are empty and one holds a third of the indices.
Batch random_batch(Bags::Layout layout, std::int64_t size, std::int64_t hotness,
                   std::int64_t num_rows, unsigned seed = 1);
Batch randomly_weighted(Batch batch, DType dtype = DType::float32);

struct Scenario {
  std::string name;
  Batch batch;
  Mode mode;
};

/// Each mode in each layout that takes it: plain, and with weights, padding and int64.
std::vector<Scenario> scenarios(std::int64_t size, std::int64_t hotness, std::int64_t num_rows);

const char* name_of(DType dtype);

/// The same shape and numbers, however they lay in memory.
bool operator==(const Dense& a, const Dense& b);
std::ostream& operator<<(std::ostream& out, const Dense& matrix);

}  // namespace cuembed::test

#include "support/data.hpp"

#include <algorithm>
#include <cmath>
#include <random>

namespace cuembed::test {
namespace {

using Layout = Bags::Layout;

double rounded_to(DType dtype, double x) {
  return detail::with_dtype(
      dtype, [&](auto type) { return cast<double>(cast<typename decltype(type)::type>(x)); });
}

/// Numbers below `bound`, of which the low ones are far more common.
Integers skewed(std::int64_t count, std::int64_t bound, std::mt19937& random) {
  std::uniform_real_distribution<double> uniform;
  Integers result(count);
  for (std::int64_t& x : result) {
    x = static_cast<std::int64_t>(std::pow(uniform(random), 4) * static_cast<double>(bound));
  }
  return result;
}

}  // namespace

Dense rows_of(const Numbers& rows, std::int64_t width, Format format) {
  Dense result{static_cast<std::int64_t>(rows.size()), width, {}, format};
  for (const double row : rows) result.values.insert(result.values.end(), width, row);
  return result;
}

Dense counting_table(std::int64_t width, Format format) {
  return rows_of({1, 2, 3, 4, 5, 6}, width, format);
}

Dense random_matrix(std::int64_t rows, std::int64_t width, Format format, unsigned seed) {
  std::mt19937 random(seed);
  std::uniform_real_distribution<double> uniform(-1, 1);
  Dense result{rows, width, Numbers(rows * width), format};
  for (double& x : result.values) x = rounded_to(format.dtype, uniform(random));
  return result;
}

std::vector<Dense> small_integers(std::int64_t rows) {
  std::vector<Dense> result{random_matrix(rows, 1), random_matrix(rows, 8, {DType::bfloat16}),
                            random_matrix(rows, 50, {DType::float16}), random_matrix(rows, 136)};
  for (Dense& matrix : result) {
    for (double& x : matrix.values) x = std::round(8 * x);
  }
  return result;
}

Batch fixed_bags(const Integers& indices, std::int64_t size) {
  return {Layout::fixed, indices, {}, size};
}

Batch one_bag(const Integers& indices) { return fixed_bags(indices, 1); }

Batch csr_bags(const Integers& indices, const Integers& offsets) {
  return {Layout::csr, indices, offsets, static_cast<std::int64_t>(offsets.size()) - 1};
}

Batch coo_bags(const Integers& indices, const Integers& bag_ids, std::int64_t size) {
  return {Layout::coo, indices, bag_ids, size};
}

Batch weighted(Batch batch, const Numbers& weights) {
  batch.weights = rows_of(weights, 1);
  return batch;
}

Batch random_batch(Layout layout, std::int64_t size, std::int64_t hotness, std::int64_t num_rows,
                   unsigned seed) {
  std::mt19937 random(seed);
  const Integers indices = skewed(size * hotness, num_rows, random);
  if (layout == Layout::fixed) return fixed_bags(indices, size);

  Integers bag_ids = skewed(size * hotness, size, random);
  for (std::size_t i = 0; i < bag_ids.size(); ++i) {
    bag_ids[i] = i % 3 == 0 ? size / 2 : bag_ids[i] / 3 * 3;
  }
  if (layout == Layout::coo) return coo_bags(indices, bag_ids, size);

  Integers offsets(size + 1);
  for (const std::int64_t bag : bag_ids) ++offsets[bag + 1];
  for (std::int64_t bag = 0; bag < size; ++bag) offsets[bag + 1] += offsets[bag];
  return csr_bags(indices, offsets);
}

Batch randomly_weighted(Batch batch, DType dtype) {
  batch.weights = random_matrix(batch.nnz(), 1, {dtype}, 7);
  // Positive, so that no mean divides by nearly zero.
  for (double& weight : batch.weights->values) weight = rounded_to(dtype, 1.25 + weight);
  return batch;
}

std::vector<Scenario> scenarios(std::int64_t size, std::int64_t hotness, std::int64_t num_rows) {
  constexpr const char* layout_names[] = {"fixed", "csr", "coo"};
  constexpr const char* mode_names[] = {"sum", "mean", "max", "concat"};
  std::vector<Scenario> result;
  for (const Layout layout : {Layout::fixed, Layout::csr, Layout::coo}) {
    const Batch plain = random_batch(layout, size, hotness, num_rows);
    for (const Mode mode : all_modes) {
      if (mode == Mode::concat && layout != Layout::fixed) continue;
      const std::string name = std::string(layout_names[static_cast<int>(layout)]) + " " +
                               mode_names[static_cast<int>(mode)];
      Batch with_options = mode == Mode::max ? plain : randomly_weighted(plain);
      with_options.padding_idx = 1;
      with_options.int64_indices = mode != Mode::mean;
      with_options.int64_cuts = mode != Mode::max;
      result.push_back({name, plain, mode});
      result.push_back({name + " with options", with_options, mode});
    }
  }
  return result;
}

const char* name_of(DType dtype) {
  constexpr const char* names[] = {"float32", "float16", "bfloat16", "float64"};
  return names[static_cast<int>(dtype)];
}

bool operator==(const Dense& a, const Dense& b) {
  const auto same = [](double x, double y) { return x == y || (std::isnan(x) && std::isnan(y)); };
  return a.rows == b.rows && a.width == b.width &&
         std::equal(a.values.begin(), a.values.end(), b.values.begin(), same);
}

std::ostream& operator<<(std::ostream& out, const Dense& matrix) {
  constexpr std::int64_t shown = 8;
  out << matrix.rows << " x " << matrix.width;
  for (std::int64_t row = 0; row < std::min(matrix.rows, shown); ++row) {
    out << " |";
    for (std::int64_t column = 0; column < std::min(matrix.width, shown); ++column) {
      out << ' ' << matrix.at(row, column);
    }
  }
  return out;
}

}  // namespace cuembed::test

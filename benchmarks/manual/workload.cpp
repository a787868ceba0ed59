#include "workload.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "cuembed/vec.hpp"
#include "flags.hpp"

namespace {

using Random = std::mt19937_64;

std::vector<float> uniform_values(std::int64_t count, float lowest, Random& random) {
  std::uniform_real_distribution<float> uniform(lowest, 1);
  std::vector<float> values(count);
  for (float& value : values) {
    value = uniform(random);
    if (FLAGS_half_embedding_type) {
      value = cuembed::cast<float>(cuembed::cast<cuembed::float16>(value));
    }
  }
  return values;
}

RepeatingMatrix random_matrix(Random& random) {
  RepeatingMatrix matrix{uniform_values(RepeatingMatrix::period, -1, random), FLAGS_embed_width};
  for (std::int64_t i = 0; i < matrix.width; ++i) matrix.values.push_back(matrix.values[i]);
  return matrix;
}

/// Draws ranks below the table's row count, rank r with a chance near (r + 1)^-alpha.
class PowerLaw {
 public:
  std::int64_t operator()(Random& random) const {
    const double u = std::uniform_real_distribution<double>()(random);
    const double drawn = g_ == 0 ? std::pow(end_, u) : std::pow(u * span_ + 1, 1 / g_);
    return static_cast<std::int64_t>(std::clamp(drawn, 1.0, end_ - 1)) - 1;
  }

 private:
  double end_ = static_cast<double>(FLAGS_num_categories) + 1;
  double g_ = 1 - FLAGS_alpha;
  double span_ = std::pow(end_, g_) - 1;
};

/// Fills the offsets, and the indices with ranks.
void draw_bags(Workload& work, Random& random) {
  // A repeat inside a bag is drawn again, but a small or steep table may have nothing else.
  constexpr int most_draws = 32;
  const PowerLaw draw_rank;
  std::uniform_int_distribution<std::int64_t> draw_length(FLAGS_csr_input ? 0 : FLAGS_hotness,
                                                          FLAGS_hotness);
  std::vector<std::int32_t> last_bag(FLAGS_num_categories, -1);
  work.offsets.push_back(0);
  for (std::int32_t bag = 0; bag < FLAGS_batch_size; ++bag) {
    for (std::int64_t left = draw_length(random); left > 0; --left) {
      std::int64_t rank = draw_rank(random);
      for (int draws = 1; last_bag[rank] == bag && draws < most_draws; ++draws) {
        rank = draw_rank(random);
      }
      if (last_bag[rank] < 0) ++work.distinct_rows;
      last_bag[rank] = bag;
      work.indices.push_back(rank);
    }
    work.offsets.push_back(static_cast<std::int32_t>(work.nnz()));
  }
}

}  // namespace

Workload make_workload() {
  Random random;  // NOLINT(bugprone-random-generator-seed): every run gets the same input
  Workload work;
  work.table = random_matrix(random);
  work.grad_output = random_matrix(random);
  draw_bags(work, random);
  if (FLAGS_weighted_sum) work.weights = uniform_values(work.nnz(), 0, random);

  std::vector<std::uint32_t> row_of_rank(FLAGS_num_categories);
  std::iota(row_of_rank.begin(), row_of_rank.end(), 0U);
  std::shuffle(row_of_rank.begin(), row_of_rank.end(), random);
  for (std::int64_t& index : work.indices) index = row_of_rank[index];
  return work;
}

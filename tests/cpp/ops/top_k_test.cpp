#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "support/backend.hpp"

namespace cuembed::test {
namespace {

CUEMBED_TEST_SUITE(TopK, Where::cpu, Where::gpu);

constexpr std::int64_t least_scratch = 1 << 20;

/// Whole numbers, whose sums are exact in any order and often equal.
Dense whole_numbers(std::int64_t rows, std::int64_t width, Format format, unsigned seed) {
  Dense matrix{rows, width};
  matrix.format = format;
  std::mt19937 random(seed);
  for (double& value : matrix.values) value = static_cast<int>(random() % 15) - 7;
  return matrix;
}

struct Found {
  Numbers scores;
  Integers rows;
  Integers counts;
};

struct Problem {
  Dense table;
  Dense queries;
  std::int64_t k;
  std::optional<Batch> exclude = {};
  std::vector<std::uint8_t> allow = {};
  std::optional<Integers> candidates = {};
  std::int64_t scratch_limit = TopKOptions{}.scratch_limit;

  std::int64_t positions() const {
    return candidates ? static_cast<std::int64_t>(candidates->size()) : table.rows;
  }

  Found run(const Backend& backend) const {
    const DeviceMatrix rows(backend.where, table);
    const DeviceMatrix batch(backend.where, queries);
    const DeviceBags bags(backend.where, exclude.value_or(Batch{}));
    const DeviceIntegers list(backend.where, candidates.value_or(Integers{}), true);
    Memory mask(backend.where, allow.size());
    mask.write(allow.data(), allow.size());
    TopKOptions options;
    options.scratch_limit = scratch_limit;
    if (exclude) options.exclude = bags.view;
    if (!allow.empty()) options.allow = reinterpret_cast<const bool*>(mask.data());
    if (candidates)
      options.candidates =
          Candidates{static_cast<const std::int64_t*>(list.input().data), positions()};

    const DeviceMatrix scores(backend.where, queries.rows * k, 1);
    const DeviceIntegers best(backend.where, queries.rows * k, k % 2 == 0);
    const DeviceIntegers counts(backend.where, queries.rows, true);
    const std::size_t scratch = top_k_scratch_bytes(rows.view(), batch.view(), k, options);
    EXPECT_LE(static_cast<std::int64_t>(scratch), scratch_limit);
    backend.run(scratch, [&](const auto& device) {
      top_k(device, rows.view(), batch.view(), k,
            {scores.as<float>().data, best.view(), counts.view()}, options);
    });
    return {scores.read().values, best.read(), counts.read()};
  }

  /// One query's rows that remain, as the negated score and the position, in ascending order.
  std::vector<std::pair<double, std::int64_t>> ranking(std::int64_t query) const {
    std::vector<std::uint8_t> stays = allow;
    stays.resize(positions(), 1);
    for (std::int64_t at = exclude ? exclude->cuts[query] : 0;
         exclude && at < exclude->cuts[query + 1]; ++at) {
      stays[exclude->indices[at]] = 0;
    }
    std::vector<std::pair<double, std::int64_t>> all;
    const double* const factors = &queries.values[query * table.width];
    for (std::int64_t position = 0; position < positions(); ++position) {
      const std::int64_t row = candidates ? (*candidates)[position] : position;
      if (row < 0 || stays[position] == 0) continue;
      const double* const numbers = &table.values[row * table.width];
      all.emplace_back(-std::inner_product(numbers, numbers + table.width, factors, 0.0), position);
    }
    const auto end = all.begin() + std::min<std::int64_t>(k, static_cast<std::int64_t>(all.size()));
    std::partial_sort(all.begin(), end, all.end());
    return {all.begin(), end};
  }

  /// Checks every `step`th query, from the last down.
  void expect_exact(const Backend& backend, std::int64_t step = 1) const {
    const Found found = run(backend);
    for (std::int64_t query = queries.rows - 1; query >= 0; query -= step) {
      const auto best = ranking(query);
      ASSERT_EQ(found.counts[query], static_cast<std::int64_t>(best.size())) << "query " << query;
      for (std::int64_t i = 0; i < k; ++i) {
        const auto expected =
            i < found.counts[query] ? best[i] : std::pair{HUGE_VAL, std::int64_t{-1}};
        ASSERT_EQ(std::pair(-found.scores[query * k + i], found.rows[query * k + i]), expected)
            << name_of(table.format.dtype) << " " << table.rows << " x " << table.width
            << ", query " << query << " of " << queries.rows << ", result " << i << " of " << k;
      }
    }
  }
};

/// Each query leaves out its own best rows but every third.
Batch most_of_the_best(const Problem& problem, const Backend& backend) {
  const Integers rows = problem.run(backend).rows;
  Batch bags = csr_bags({}, {0});
  bags.size = problem.queries.rows;
  for (std::int64_t i = 0; i < problem.queries.rows * problem.k; ++i) {
    if (i % 3 != 0 && rows[i] >= 0) bags.indices.push_back(rows[i]);
    if ((i + 1) % problem.k == 0) bags.cuts.push_back(bags.nnz());
  }
  return bags;
}

TEST_P(TopK, TakesAnyWidthAndAlignmentInEachType) {
  for (const DType dtype : all_dtypes) {
    for (const std::int64_t width : {1, 8, 50, 129, 1100}) {
      for (const Format format : {Format{dtype}, Format{dtype, 3, 1}}) {
        Problem{whole_numbers(40 + 9000 / (width + 8), width, format, 1),
                whole_numbers(width % 7 + 1, width, format, 2), 9}
            .expect_exact(backend);
      }
    }
  }
}

TEST_P(TopK, TakesAnyBatchWithQueriesOfEitherType) {
  const Dense table = whole_numbers(3000, 24, {DType::float16}, 1);
  for (const std::int64_t batch : {0, 1, 5, 17, 65, 130}) {
    for (const DType dtype : {DType::float16, DType::float32}) {
      Problem{table, whole_numbers(batch, 24, {dtype}, 2), 4}.expect_exact(backend, 8);
    }
  }
}

TEST_P(TopK, TakesAnyKInRounds) {
  for (const std::int64_t k : {0, 1, 300, 4096, 4097, 20'001}) {
    Problem problem{whole_numbers(20'000, 4, {}, 1), whole_numbers(1, 4, {}, 2), k};
    problem.scratch_limit = least_scratch;
    problem.expect_exact(backend);
  }
  Problem{whole_numbers(0, 4, {}, 1), whole_numbers(2, 4, {}, 2), 3}.expect_exact(backend);
}

TEST_P(TopK, CutsQueriesAndRowsToFitItsScratch) {
  for (const auto& [batch, k] : {std::pair{100, 10}, std::pair{2, 4200}}) {
    Problem problem{whole_numbers(300'001, 2, {DType::float16}, 1),
                    whole_numbers(batch, 2, {DType::float16}, 2), k};
    problem.scratch_limit = least_scratch;
    problem.exclude = most_of_the_best(problem, backend);
    problem.expect_exact(backend, 99);
  }
}

TEST_P(TopK, FiltersAListOfCandidatesByPosition) {
  Problem problem{whole_numbers(500, 16, {DType::bfloat16}, 1),
                  whole_numbers(3, 16, {DType::bfloat16}, 2), 12};
  problem.candidates.emplace();
  for (std::int64_t i = 0; i < 30'000; ++i) {
    problem.candidates->push_back(i * 7 % 501 - 1);
    problem.allow.push_back(i % 5 * 2);
  }
  problem.exclude = most_of_the_best(problem, backend);
  problem.expect_exact(backend);
}

// A GPU deals the keys out to its threads in turn, and expects each to get few of the best.
TEST_P(TopK, FindsBestRowsThatRepeatWithTheThreads) {
  Problem problem{{200'000, 1}, rows_of({1}, 1), 4097};
  for (std::int64_t row = 0; row < problem.table.rows; ++row) {
    problem.table.at(row, 0) = static_cast<double>(row % 8192 < 1024 ? row : -row);
  }
  problem.expect_exact(backend);
}

TEST_P(TopK, ReportsBadEntries) {
  Problem problem{counting_table(), rows_of({1}), 2, csr_bags({5, 6}, {0, 2})};
  const auto run = [&] { problem.run(backend); };
  EXPECT_TRUE(backend.throws<std::out_of_range>("top_k: index 6 at position 1", run));
  problem.exclude = csr_bags({5, 4}, {0, 3});
  EXPECT_TRUE(backend.throws<std::invalid_argument>("top_k: offset 3 at position 1", run));
  problem.exclude = {};
  problem.candidates = Integers{0, -1, -2};
  EXPECT_TRUE(backend.throws<std::out_of_range>("top_k: index -2 at position 2", run));
}

TEST(TopKArguments, AreRefusedByName) {
  float numbers[8] = {};
  float scores[2];
  std::int64_t rows[2];
  const Matrix<float> table{numbers, 4, 2};
  const Matrix<float> query{numbers, 1, 2};
  const Backend backend(Where::cpu);
  const auto is_refused = [&](const char* text, InMatrix queries, std::int64_t k,
                              TopKResults results, const TopKOptions& options = {}) {
    return backend.throws<std::invalid_argument>(
        text, [&] { top_k(Cpu{}, table, queries, k, results, options); });
  };
  EXPECT_TRUE(is_refused("k is -1", query, -1, {scores, rows}));
  EXPECT_TRUE(is_refused("queries has width 3", Matrix<float>{numbers, 1, 3}, 2, {scores, rows}));
  EXPECT_TRUE(is_refused("rows is null", query, 2, {scores}));
  EXPECT_TRUE(is_refused("scores overlaps table", query, 2, {numbers + 6, rows}));
  EXPECT_TRUE(is_refused("metric is 2", query, 2, {scores, rows}, {static_cast<Metric>(2)}));
  EXPECT_TRUE(is_refused("exclude has 2 bags", query, 2, {scores, rows},
                         {Metric::dot, nullptr, FixedBags(rows, 2, 0)}));
}

TEST(TopKPlan, KeepsScratchUnder256MBAtAnySize) {
  const int seen[1] = {};
  for (const std::int64_t rows : {1LL, 1LL << 20, 1LL << 27, 4'000'000'000LL}) {
    for (const std::int64_t batch : {1, 1000, 1 << 24}) {
      for (const std::int64_t k : {1, 4096, 1 << 26}) {
        for (const std::int64_t width : {1, 128, 1 << 25}) {
          TopKOptions options;
          if (width == 128) options.exclude = FixedBags(seen, batch, 1);
          EXPECT_LT(top_k_scratch_bytes(Matrix<float>{nullptr, rows, width},
                                        Matrix<float>{nullptr, batch, width}, k, options),
                    256'000'000U);
        }
      }
    }
  }
}

TEST(TopKPlan, StoresOnlyGroupMaximaUnlessKIsLarge) {
  const auto group_rows = [](std::int64_t rows, std::int64_t k) {
    const auto search = detail::make_search(Matrix<float16>{nullptr, rows, 128},
                                            Matrix<float16>{nullptr, 256, 128}, k, {});
    return 1 << detail::cuda::plan_top_k({}, search).group_bits;
  };
  EXPECT_GE(group_rows(10'000'000, 100), 32);
  EXPECT_EQ(group_rows(10'000, 1000), 1);
}

}  // namespace
}  // namespace cuembed::test

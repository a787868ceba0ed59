#include <cmath>

#include "support/backend.hpp"
#include "support/reference.hpp"
#include "support/tuning.hpp"

namespace cuembed::test {
namespace {

CUEMBED_TEST_SUITE(Forward, Where::cpu, Where::gpu);

void expect_reference(const Backend& backend, const Dense& table, const Scenario& scenario,
                      Format out) {
  EXPECT_TRUE(matches(backend.forward(table, scenario.batch, scenario.mode, out),
                      reference::forward(table, scenario.batch, scenario.mode), table.format.dtype))
      << scenario.name << " of a " << name_of(table.format.dtype) << " table";
}

TEST_P(Forward, MatchesTheReferenceInEachType) {
  for (const DType dtype : all_dtypes) {
    const Dense table = random_matrix(300, 24, {dtype});
    for (const Scenario& s : scenarios(101, 7, 300)) expect_reference(backend, table, s, {dtype});
  }
}

TEST_P(Forward, TakesAnyWidth) {
  for (const std::int64_t width : {1, 2, 3, 8, 50, 129, 520}) {
    const Dense table = random_matrix(40, width, {DType::float16});
    for (const Scenario& s : scenarios(37, 5, 40)) expect_reference(backend, table, s, {});
  }
}

TEST_P(Forward, LoadsOfFour16BitColumnsGiveTheBitsOfPairs) {
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    // The last two outputs allow only pairs.
    for (const Format out : {Format{dtype}, Format{}, Format{dtype, 2}, Format{dtype, 0, 2}}) {
      for (const std::int64_t width : {4, 12, 20, 300}) {
        const Dense table = random_matrix(40, width, {dtype});
        for (const Scenario& s : scenarios(9, width == 20 ? 15 : 4, 40)) {
          if (s.batch.layout != Bags::Layout::fixed) continue;
          const Dense by_pairs = backend.forward(table, s.batch, s.mode, out);
          const ChangedTuning changed([](auto& tuning) { tuning.by_thread.threads = 1; });
          EXPECT_EQ(backend.forward(table, s.batch, s.mode, out), by_pairs) << s.name;
        }
      }
    }
  }
}

TEST_P(Forward, TakesBagsOfOneAndBagsOfThousands) {
  const Format exact{DType::float64};
  const Dense table = random_matrix(5000, 8, exact);
  for (const Scenario& s : scenarios(30011, 1, 5000)) expect_reference(backend, table, s, exact);
  for (const Scenario& s : scenarios(5, 6007, 5000)) expect_reference(backend, table, s, exact);
}

TEST_P(Forward, LongBagsOfSmallIntegersAddUpExactly) {
  for (const Dense& table : small_integers(500)) {
    for (const auto layout : {Bags::Layout::fixed, Bags::Layout::csr}) {
      const Batch batch = random_batch(layout, 11, 3001, 500);
      EXPECT_EQ(backend.forward(table, batch, Mode::sum),
                reference::forward(table, batch, Mode::sum).exact);
    }
  }
}

TEST_P(Forward, MixesTheTypesOfTableWeightsAndOutput) {
  const Batch batch = random_batch(Bags::Layout::csr, 20, 4, 30);
  for (const DType dtype : all_dtypes) {
    for (const DType other : all_dtypes) {
      expect_reference(backend, random_matrix(30, 16, {dtype}),
                       {"weighted sum", randomly_weighted(batch, other), Mode::sum}, {other});
    }
  }
}

TEST_P(Forward, TakesStridedAndMisalignedMatrices) {
  const Format aligned{DType::float16};
  for (const Format odd :
       {Format{DType::float16, 3, 0}, Format{DType::float16, 0, 1}, Format{DType::float16, 8, 2}}) {
    for (const Scenario& s : scenarios(19, 3, 25)) {
      expect_reference(backend, random_matrix(25, 16, odd), s, aligned);
      expect_reference(backend, random_matrix(25, 16, aligned), s, odd);
    }
  }
}

TEST_P(Forward, WideRowsAreWhole) {
  for (const std::int64_t width : {1028, 2052, 4100}) {
    EXPECT_EQ(backend.forward(counting_table(width), one_bag({1, 4}), Mode::sum),
              rows_of({7}, width));
  }
}

TEST_P(Forward, EmptyBagsGiveZeros) {
  const Batch batch = csr_bags({1, 3}, {0, 0, 2, 2});
  EXPECT_EQ(backend.forward(counting_table(), batch, Mode::mean), rows_of({0, 3, 0}));
  EXPECT_EQ(backend.forward(counting_table(), batch, Mode::max), rows_of({0, 4, 0}));
}

TEST_P(Forward, TakesNoIndicesAndNoBags) {
  for (const Mode mode : {Mode::sum, Mode::mean, Mode::max}) {
    for (const Batch& batch : {csr_bags({}, {0, 0, 0}), coo_bags({}, {}, 2), fixed_bags({}, 2)}) {
      EXPECT_EQ(backend.forward(counting_table(), batch, mode), rows_of({0, 0}));
    }
    for (const Batch& batch : {csr_bags({}, {0}), coo_bags({}, {}, 0), fixed_bags({}, 0)}) {
      EXPECT_EQ(backend.forward(counting_table(), batch, mode), rows_of({}));
    }
  }
}

TEST_P(Forward, AZeroWeightTotalGivesZeros) {
  const Batch batch = weighted(fixed_bags({2, 4, 2, 4}, 2), {0, 0, 1, -1});
  EXPECT_EQ(backend.forward(counting_table(), batch, Mode::mean), rows_of({0, 0}));
}

TEST_P(Forward, PaddingIsAbsent) {
  for (const std::int64_t padding : {0, -1}) {
    Batch batch = csr_bags({3, padding, padding, 5, padding, padding}, {0, 4, 6});
    batch.padding_idx = padding;
    Dense table = counting_table();
    table.at(0, 0) = NAN;
    EXPECT_EQ(backend.forward(table, batch, Mode::mean), rows_of({5, 0}));
  }
}

TEST_P(Forward, PartialOffsetsLeaveTheRestUnread) {
  Batch batch = csr_bags({99, 0, 1, 2, -7, 99}, {1, 3, 4});
  batch.partial = true;
  EXPECT_EQ(backend.forward(counting_table(), batch, Mode::sum), rows_of({3, 3}));
}

TEST_P(Forward, ANanWinsAMaxOnlyWhenItComesFirst) {
  const Dense table = rows_of({1, NAN, 2});
  EXPECT_EQ(backend.forward(table, fixed_bags({1, 0, 2, 0, 1, 2}, 2), Mode::max),
            rows_of({NAN, 2}));
}

TEST_P(Forward, SumsRunInTheTablesTypeOnlyOnRequest) {
  // 2049 and 257 are the first integers that float16 and bfloat16 cannot hold.
  for (const auto& [dtype, large] : {std::pair{DType::float16, 2048.0}, {DType::bfloat16, 256.0}}) {
    const Dense table = rows_of({large, 1}, 8, {dtype});
    EXPECT_EQ(backend.forward(table, one_bag({0, 1}), Mode::sum), rows_of({large + 1}, 8));
    EXPECT_EQ(backend.forward(table, one_bag({0, 1}), Mode::sum, {}, Sums::table_type),
              rows_of({large}, 8));
  }
}

}  // namespace
}  // namespace cuembed::test

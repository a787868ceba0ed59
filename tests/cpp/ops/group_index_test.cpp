#include "support/backend.hpp"
#include "support/reference.hpp"

namespace cuembed::test {
namespace {

CUEMBED_TEST_SUITE(GroupIndex, Where::cpu, Where::gpu);

struct Member {
  Dense table;
  Integers indices;
  Dense values = {};
};

/// A group in the back end's memory, with an output for each member.
class PlacedGroup {
 public:
  PlacedGroup(const Backend& backend, const std::vector<Member>& members) : backend_(backend) {
    for (const auto& [table, rows, added] : members) {
      indices_.emplace_back(backend.where, rows, tables.size() % 2 == 0);
      tables.push_back(DeviceMatrix::guarded(backend.where, table));
      outs.emplace_back(backend.where, rows.size(), table.width, table.format);
      values_.emplace_back(backend.where, added);
    }
  }

  void select() const {
    std::vector<IndexSelect> group;
    group.reserve(tables.size());
    for (std::size_t i = 0; i < tables.size(); ++i) {
      group.push_back({tables[i].view(), indices_[i].input(), outs[i].view()});
    }
    backend_.run(0, [&](const auto& device) { group_index_select(device, group); });
  }

  void add(DType dtype) const {
    detail::with_dtype(dtype, [&](auto type) {
      using T = typename decltype(type)::type;
      std::vector<IndexAdd<T>> group;
      group.reserve(tables.size());
      for (std::size_t i = 0; i < tables.size(); ++i) {
        group.push_back({tables[i].view(), indices_[i].input(), values_[i].as<T>()});
      }
      backend_.run(group_index_add_scratch_bytes(group),
                   [&](const auto& device) { group_index_add(device, group); });
    });
  }

  std::vector<DeviceMatrix> tables;
  std::vector<DeviceMatrix> outs;

 private:
  const Backend& backend_;
  std::vector<DeviceIntegers> indices_;
  std::vector<DeviceMatrix> values_;
};

Member random_member(std::int64_t width, std::int64_t count, Format table, Format values) {
  constexpr std::int64_t rows = 50;
  return {random_matrix(rows, width, table),
          random_batch(Bags::Layout::fixed, count, 1, rows).indices,
          random_matrix(count, width, values, 2)};
}

void expect_reference(const Backend& backend, const std::vector<Member>& members) {
  const PlacedGroup group(backend, members);
  const DType added = members[0].values.format.dtype;
  group.select();
  group.add(added);
  for (std::size_t i = 0; i < members.size(); ++i) {
    const auto& [table, indices, values] = members[i];
    const Batch lookup = fixed_bags(indices, values.rows);
    EXPECT_EQ(group.outs[i].read(), reference::forward(table, lookup, Mode::concat).exact) << i;
    Expected sums = reference::backward(values, table, lookup, Mode::concat);
    for (std::int64_t at = 0; at < table.rows * table.width; ++at) {
      sums.add(at / table.width, at % table.width, table.values[at]);
    }
    EXPECT_TRUE(matches(group.tables[i].read(), sums, added)) << "member " << i;
  }
}

TEST_P(GroupIndex, TakesAnyWidthInEachType) {
  for (const DType dtype : all_dtypes) {
    for (const Integers& widths : {Integers{8, 24, 1032}, Integers{1, 2, 3, 4, 6, 50, 129}}) {
      std::vector<Member> members;
      for (const std::int64_t width : widths) {
        members.push_back(random_member(width, 20'000 / (width + 20), {dtype}, {dtype}));
      }
      expect_reference(backend, members);
    }
  }
}

TEST_P(GroupIndex, TakesMembersOfOtherTypesAndAlignments) {
  std::vector<Member> members;
  for (const DType dtype : all_dtypes) {
    members.push_back(random_member(16, 70, {dtype, 3, 1}, {}));
    members.push_back(random_member(16, 70, {dtype}, {DType::float32, 1, 3}));
  }
  expect_reference(backend, members);
}

TEST_P(GroupIndex, TakesHundredsOfMembers) {
  std::vector<Member> members;
  members.reserve(300);
  for (int i = 0; i < 300; ++i) members.push_back(random_member(4 + i % 3 * 4, 1 + i % 40, {}, {}));
  expect_reference(backend, members);
}

TEST_P(GroupIndex, ReportsABadIndexWithItsMember) {
  const PlacedGroup group(backend, {{counting_table(), {1}, rows_of({1})},
                                    {counting_table(), {1, 6}, rows_of({1, 1})}});
  const std::string text = "index 6 at position 1, of member 1,";
  EXPECT_TRUE(backend.throws<std::out_of_range>(text, [&] { group.select(); }));
  EXPECT_TRUE(backend.throws<std::out_of_range>(text, [&] { group.add(DType::float32); }));
  for (const auto& table : group.tables) EXPECT_EQ(table.read(), counting_table());
}

TEST(GroupIndexArguments, AreRefusedByName) {
  const Backend backend(Where::cpu);
  float numbers[16] = {};
  double wide[4] = {};
  const int indices[] = {0};
  const Matrix<float> input{numbers, 2, 4};
  const Matrix<float> out{numbers + 8, 1, 4};
  const auto refuses = [&](const std::string& text, const std::vector<IndexSelect>& group) {
    return backend.throws<std::invalid_argument>(text, [&] { group_index_select(Cpu{}, group); });
  };
  EXPECT_TRUE(refuses("indices of member 0 is null", {{input, nullptr, out}}));
  EXPECT_TRUE(
      refuses("out of member 0 is 1 x 3", {{input, indices, Matrix<float>{out.data, 1, 3}}}));
  EXPECT_TRUE(refuses("another type", {{input, indices, Matrix<double>{wide, 1, 4}}}));
  EXPECT_TRUE(refuses("overlaps another's out", {{input, indices, out}, {input, indices, out}}));
  EXPECT_TRUE(refuses("another's input",
                      {{input, indices, out}, {out, indices, Matrix<float>{numbers + 12, 1, 4}}}));
}

}  // namespace
}  // namespace cuembed::test

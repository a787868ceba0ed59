#include "support/backend.hpp"

namespace cuembed::test {
namespace {

CUEMBED_TEST_SUITE(Init, Where::cpu, Where::gpu);

TEST_P(Init, AShardHasTheBitsOfTheWholeTableOnTheCpu) {
  for (const init::Distribution from : {init::uniform(-1, 3), init::normal(0.5, 1)}) {
    for (const DType dtype : all_dtypes) {
      const DeviceMatrix whole(Where::cpu, 90, 37, {dtype});
      init::fill(Cpu{}, whole.view(), from, {7, "items"});
      const DeviceMatrix shard(backend.where, 30, 37, {dtype, 3, 1});
      backend.run(0, [&](const auto& device) {
        init::fill(device, shard.view(), from, {7, "items", 2, 3});
      });
      Dense all = whole.read();
      Dense expected{30, 37};
      for (std::int64_t r = 0; r < 30; ++r) {
        for (std::int64_t c = 0; c < 37; ++c) expected.at(r, c) = all.at(2 + 3 * r, c);
      }
      EXPECT_EQ(shard.read(), expected);
      EXPECT_NE(all.at(0, 0), all.at(1, 0));
    }
  }
}

TEST(InitArguments, AreRefusedByName) {
  const Backend backend(Where::cpu);
  float numbers[4] = {};
  const auto refuses = [&](const std::string& text, const init::Distribution& from) {
    return backend.throws<std::invalid_argument>(
        text, [&] { init::fill(Cpu{}, Matrix<float>{numbers, 2, 2}, from, {}); });
  };
  EXPECT_TRUE(refuses("low is above high", init::uniform(1, 0)));
  EXPECT_TRUE(refuses("std is negative", init::normal(-1)));
  EXPECT_TRUE(refuses("too large for the table's type", init::constant(1e39)));
  EXPECT_EQ(numbers[0], 0);
}

}  // namespace
}  // namespace cuembed::test

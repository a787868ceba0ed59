#include <future>

#include "support/backend.hpp"

namespace cuembed::test {
namespace {

CUEMBED_TEST_SUITE(Determinism, Where::cpu, Where::gpu);

/// Every result of a step whose bags and runs are long enough to be shared among threads.
std::vector<Dense> results_of(const Backend& backend) {
  const Dense table = random_matrix(2000, 32);
  const Dense grad_output = random_matrix(4000, 32, {}, 2);
  std::vector<Dense> results;
  for (const auto layout : {Bags::Layout::fixed, Bags::Layout::csr, Bags::Layout::coo}) {
    const Batch batch = randomly_weighted(random_batch(layout, 4000, 20, 2000));
    for (const Mode mode : {Mode::sum, Mode::mean}) {
      const OwnedTransposed owned = backend.forward_and_transpose(table, batch, mode);
      results.push_back(owned.output);
      results.push_back(backend.backward(grad_output, owned));
      results.push_back(backend.weights_grad(grad_output, table, batch, mode));
    }
  }
  return results;
}

TEST_P(Determinism, TheBitsDependOnNeitherThreadsNorOtherCallers) {
  const std::vector<Dense> alone = results_of(Backend(backend.where, 1));
  std::vector<std::future<std::vector<Dense>>> callers;
  for (const int threads : {1, 2, 3, 8}) {
    callers.push_back(std::async(std::launch::async, [this, threads] {
      return results_of(Backend(backend.where, threads));
    }));
  }
  for (auto& caller : callers) EXPECT_EQ(caller.get(), alone);
}

}  // namespace
}  // namespace cuembed::test

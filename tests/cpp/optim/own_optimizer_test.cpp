// A user's functor on the CPU. examples/own_optimizer.cu runs one on the GPU.
#include "cuembed/detail/ops/apply.hpp"
#include "support/backend.hpp"

namespace cuembed::test {
namespace {

/// Keeps the sum of the gradients and the number of the row's last step.
struct Recording {
  static constexpr int state_size = 2;
  double gain;

  template <class Real>
  void operator()(Real& weight, Real grad, Real* state, Step<Real> step) const {
    state[0] += grad;
    state[1] = static_cast<Real>(step.number);
    weight -= step.lr * gain * state[0];
  }
};

TEST(OwnOptimizer, SeesSummedGradientsItsStateAndTheStep) {
  Numbers weights{1, 2, 3};
  const Matrix<double> table{weights.data(), 3, 1};
  const Recording rule{4};
  ASSERT_EQ(state_floats(rule, table), 8);
  const auto state = DeviceMatrix::guarded(Where::cpu, {1, 8});
  const double lr = 0.5;
  std::int64_t steps = 6;
  const Optimizer<Recording> optimizer{rule, state.as<float>().data, &lr, &steps};

  const double gradients[] = {1, 2, 4};
  const int rows[] = {2, 0, 2};
  const Snapshot snapshot = Backend(Where::cpu).transpose(fixed_bags({2, 0, 2}, 3), 3, Mode::sum);
  step(Cpu{}, optimizer, table, Matrix<const double>{gradients, 3, 1}, snapshot.t);
  apply<double>(Cpu{}, optimizer, table, {Matrix<const double>{gradients, 1, 1}, rows});
  EXPECT_EQ(weights, (Numbers{1 - 2 * 2, 2, 3 - 2 * 5 - 2 * 6}));
  EXPECT_EQ(state.read().values, (Numbers{2, 0, 6, 0, 7, 0, 8, 0}));
  EXPECT_EQ(steps, 8);
}

}  // namespace
}  // namespace cuembed::test

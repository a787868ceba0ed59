// A user's functor on the CPU. examples/own_optimizer.cu runs one on the GPU.
#include "cuembed/detail/ops/gradients/update.hpp"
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
  const OwnedTransposed owned =
      Backend(Where::cpu).transpose(fixed_bags({2, 0, 2}, 3), 3, Mode::sum);
  step(Cpu{}, optimizer, table, Matrix<const double>{gradients, 3, 1}, owned.t);
  apply<double>(Cpu{}, optimizer, table, {Matrix<const double>{gradients, 1, 1}, rows});
  EXPECT_EQ(weights, (Numbers{1 - 2 * 2, 2, 3 - 2 * 5 - 2 * 6}));
  EXPECT_EQ(state.read().values, (Numbers{2, 0, 6, 0, 7, 0, 8, 0}));
  EXPECT_EQ(steps, 8);
}

/// Divides each row's step by the largest mean square that the row has met.
struct Normalized {
  static constexpr int state_size = 1;

  template <class Real>
  Real update_row(Real largest, Real mean_square) const {
    return std::max(largest, mean_square);
  }

  template <class Real>
  void operator()(Real& weight, Real grad, Real* state, Step<Real> step) const {
    state[0] = grad;
    weight -= step.lr * grad / state[state_size];
  }
};

TEST(OwnOptimizer, MayKeepANumberForEachRow) {
  Numbers weights(4);
  const Matrix<double> table{weights.data(), 2, 2};
  ASSERT_EQ(state_floats(Normalized{}, table), 4 + 2);
  const auto state = DeviceMatrix::guarded(Where::cpu, {1, 6});
  const double lr = 10;
  std::int64_t steps = 0;
  const Optimizer<Normalized> optimizer{{}, state.as<float>().data, &lr, &steps};
  const int row = 1;
  for (const Numbers& gradient : {Numbers{1, 3}, Numbers{2, 1}}) {
    apply<double>(Cpu{}, optimizer, table, {Matrix<const double>{gradient.data(), 1, 2}, &row});
  }
  EXPECT_EQ(weights, (Numbers{0, 0, -2 - 4, -6 - 2}));
  EXPECT_EQ(state.read().values, (Numbers{0, 0, 2, 1, 0, 5}));
}

}  // namespace
}  // namespace cuembed::test

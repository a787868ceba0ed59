// On the GPU, a large batch splits a set's launches by alignment and pads its output's columns.
#include "cuembed/detail/cuda/scratch/operations.hpp"
#include "support/device_set.hpp"

namespace cuembed::test {
namespace {

CUEMBED_TEST_SUITE(MixedAlignment, Where::gpu);

struct LargeBatch {
  /// The odd table comes first, so that it shifts the columns of all the others.
  explicit LargeBatch(DType dtype) {
    for (const std::int64_t width : {3, 128, 6, 520}) {
      model.tables.push_back(whole_numbers(300 + width, width, {dtype}, width));
    }
    model.features = {
        {0, Mode::sum}, {1, Mode::sum}, {2, Mode::sum}, {3, Mode::sum}, {1, Mode::max}};
    batch = random_batch(model, Bags::Layout::csr, 401, 24);
    grad_output = whole_numbers(401, model.output_width(), {dtype});
  }

  Model model;
  Batch batch;
  Dense grad_output;
};

TEST_P(MixedAlignment, ForwardBackwardAndStepMatchTheReferenceWithinTheirScratch) {
  for (const DType dtype : {DType::float16, DType::float32}) {
    const auto [model, batch, grad_output] = LargeBatch(dtype);
    ASSERT_GE(batch.nnz() * 657 / 4, detail::cuda::min_split_elements);
    const DeviceSet set(backend, model);
    const OwnedTransposed owned = set.forward_and_transpose(batch);
    EXPECT_TRUE(matches(owned.output, reference::forward(model, batch), DType::float32));

    const std::vector<TableGradient> expected = reference::backward(grad_output, model, batch);
    const std::vector<Dense> grads = set.backward(grad_output, owned);
    for (std::size_t i = 0; i < grads.size(); ++i) {
      EXPECT_TRUE(matches(grads[i], expected[i].sums, DType::float32)) << "table " << i;
    }
    for (const AnyRule& rule : {AnyRule(RowwiseAdagrad{0.5}), AnyRule(Adagrad{0.5})}) {
      const DeviceOptimizer optimizer(set, rule);
      const Trained before = optimizer.read();
      optimizer.step(grad_output, owned);
      EXPECT_TRUE(is_update(optimizer.read(), before, rule, DeviceOptimizer::first_lr, expected));
    }
  }
}

}  // namespace
}  // namespace cuembed::test

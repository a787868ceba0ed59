// On the GPU, a large batch splits a set's launches by alignment and pads its output's columns.
#include "support/device_set.hpp"
#include "support/tuning.hpp"

namespace cuembed::test {
namespace {

CUEMBED_TEST_SUITE(MixedAlignment, Where::gpu);

struct MixedBatch {
  /// The odd table comes first, so that it shifts the columns of all the others.
  explicit MixedBatch(DType dtype) {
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
  // Splitting and padding count as free, so that a small batch does both.
  const ChangedTuning free([](auto& tuning) { tuning.alignment = {0, 0}; });
  for (const DType dtype : {DType::float16, DType::float32}) {
    const auto [model, batch, grad_output] = MixedBatch(dtype);
    const DeviceSet set(backend, model);
    if (dtype == DType::float32) {
      const DeviceBags bags(backend.where, batch);
      const auto& tables = set.as<float>();
      ASSERT_TRUE(detail::cuda::pads_output(
          detail::cuda::tuning_table()[0].alignment, tables,
          detail::make_lookups(detail::Operation::forward, tables, bags.view), dtype));
    }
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

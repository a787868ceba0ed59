// A wait, an allocation or a use of the default stream would break these captures.
#include <algorithm>

#include "cuembed/cuda_errors.hpp"
#include "support/device_set.hpp"

namespace cuembed::test {
namespace {

CUEMBED_TEST_SUITE(Graph, Where::gpu);

class Captured {
 public:
  template <class F>
  Captured(cudaStream_t stream, const F& work) : stream_(stream) {
    detail::cuda::check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), "to capture");
    try {
      work();
    } catch (const std::exception& error) {
      // The capture must end, or it would break the tests that follow.
      ADD_FAILURE() << error.what();
    }
    cudaGraph_t graph = nullptr;
    detail::cuda::check(cudaStreamEndCapture(stream, &graph), "to end a capture");
    detail::cuda::check(cudaGraphInstantiate(&executable_, graph, 0), "to instantiate a graph");
    detail::cuda::check(cudaGraphGetNodes(graph, nullptr, &nodes_), "to count a graph's nodes");
    cudaGraphDestroy(graph);
  }
  Captured(const Captured&) = delete;
  Captured& operator=(const Captured&) = delete;
  ~Captured() { cudaGraphExecDestroy(executable_); }

  std::size_t nodes() const { return nodes_; }

  void replay() const {
    detail::cuda::check(cudaGraphLaunch(executable_, stream_), "to launch a graph");
    detail::cuda::check(cudaStreamSynchronize(stream_), "to run a graph");
  }

 private:
  cudaStream_t stream_;
  cudaGraphExec_t executable_ = nullptr;
  std::size_t nodes_ = 0;
};

void expect_replays_equal_plain_runs(const Backend& backend, Bags::Layout layout,
                                     std::int64_t size) {
  constexpr std::int64_t rows = 3000;
  constexpr std::int64_t width = 16;
  constexpr Mode mode = Mode::mean;
  const auto batch_of = [&](unsigned seed) {
    return randomly_weighted(random_batch(layout, size, 5, rows, seed));
  };
  const Dense table = random_matrix(rows, width);
  const DeviceMatrix input(Where::gpu, table);
  DeviceBags bags(Where::gpu, batch_of(1));
  const DeviceMatrix out(Where::gpu, size, width);
  const DeviceMatrix full(Where::gpu, rows, width);
  const DeviceIntegers sparse_rows(Where::gpu, rows, true);
  const DeviceMatrix sparse_values(Where::gpu, rows, width);
  const DeviceMatrix of_weights(Where::gpu, bags.view.nnz(), 1);
  const Memory storage = Memory::workspace(Where::gpu, transposed_bytes(bags.view, mode));
  const Memory scratch = Memory::workspace(
      Where::gpu, std::max({forward_and_transpose_scratch_bytes(input.view(), bags.view, mode),
                            backward_scratch_bytes(out.view(), bags.view.nnz()),
                            weights_grad_scratch_bytes(bags.view, mode)}));
  const Cuda gpu = backend.cuda(scratch.buffer());

  const Captured step(gpu.stream, [&] {
    const Transposed t = forward_and_transpose(gpu, input.as<float>(), bags.view, mode, out.view(),
                                               storage.buffer());
    backward(gpu, out.as<float>(), t, full.view());
    backward_compressed(gpu, out.as<float>(), t, {sparse_rows.view(), sparse_values.view()});
    weights_grad(gpu, out.view(), input.as<float>(), bags.view, mode, of_weights.floats());
  });

  for (const unsigned seed : {2, 3}) {
    const Batch batch = batch_of(seed);
    bags.indices.write(batch.indices);
    bags.cuts.write(batch.cuts);
    step.replay();
    const OwnedTransposed plain = backend.forward_and_transpose(table, batch, mode);
    const Sparse sparse = backend.backward_compressed(plain.output, plain, rows);
    EXPECT_EQ(out.read(), plain.output);
    EXPECT_EQ(full.read(), backend.backward(plain.output, plain));
    EXPECT_EQ(sparse_rows.read(), sparse.rows);
    EXPECT_EQ(sparse_values.read(), sparse.values);
    EXPECT_EQ(of_weights.read(), backend.weights_grad(plain.output, table, batch, mode));
  }
}

TEST_P(Graph, AStepReplaysOnNewIndices) {
  for (const auto layout : {Bags::Layout::fixed, Bags::Layout::csr, Bags::Layout::coo}) {
    for (const std::int64_t size : {20, 10000}) {
      SCOPED_TRACE(testing::Message() << size << " bags, layout " << static_cast<int>(layout));
      expect_replays_equal_plain_runs(backend, layout, size);
    }
  }
}

/// Captures a training step, checks its replays at two rates against plain runs, and returns its
/// node count. The rows and the indices in all do not depend on `tables`.
std::size_t nodes_of_a_training_step(const Backend& backend, Bags::Layout layout, int tables) {
  Model model;
  for (int i = 0; i < tables; ++i) {
    model.tables.push_back(random_matrix(3000 / tables, 8 << (i % 3), {}, i));
    model.features.push_back({i, all_modes[i % 3]});
  }
  const Batch batch = random_batch(model, layout, 2400 / tables, 4);
  const RowwiseAdagrad rule;
  const DeviceSet set(backend, model);
  const DeviceSet plain_set(backend, model);
  DeviceOptimizer optimizer(set, rule);
  DeviceOptimizer plain(plain_set, rule);
  const TableSet<float>& view = set.as<float>();
  const DeviceBags bags(Where::gpu, batch);
  const DeviceMatrix out(Where::gpu, view.output_rows(bags.view), view.output_width());
  const Memory storage = Memory::workspace(Where::gpu, transposed_bytes(view, bags.view));
  const Memory scratch =
      Memory::workspace(Where::gpu, std::max(forward_and_transpose_scratch_bytes(view, bags.view),
                                             step_scratch_bytes(view, out.view(), batch.nnz())));
  const Cuda gpu = backend.cuda(scratch.buffer());

  const Captured training(gpu.stream, [&] {
    const Transposed t = forward_and_transpose(gpu, view, bags.view, out.view(), storage.buffer());
    step(gpu, optimizer.with(rule), view, out.as<float>(), t);
  });
  for (const double lr : {0.5, 0.125}) {
    optimizer.set_lr(lr);
    plain.set_lr(lr);
    training.replay();
    const OwnedTransposed owned = plain_set.forward_and_transpose(batch);
    plain.step(owned.output, owned);
    EXPECT_EQ(optimizer.read(), plain.read());
  }
  EXPECT_EQ(optimizer.read().steps, 2);
  scratch.check_guards();
  return training.nodes();
}

/// Captures `apply` on dense gradients, checks a replay against a plain run, and returns its node
/// count.
std::size_t nodes_of_apply(const Backend& backend, int tables) {
  Model model;
  std::vector<Stored> stored;
  std::vector<DeviceMatrix> values;
  std::vector<StoredGrad> grads;
  for (int i = 0; i < tables; ++i) {
    model.tables.push_back(random_matrix(3000 / tables, 8 << (i % 3), {}, i));
    model.features.push_back({i, Mode::sum});
    stored.push_back({random_matrix(3000 / tables, 8 << (i % 3), {}, tables + i)});
    grads.push_back({values.emplace_back(Where::gpu, stored.back().values).view()});
  }
  const DeviceSet set(backend, model);
  const DeviceSet plain_set(backend, model);
  const DeviceOptimizer optimizer(set, Adam{});
  const DeviceOptimizer plain(plain_set, Adam{});
  const Memory scratch = Memory::workspace(Where::gpu, apply_scratch_bytes(grads));
  const Cuda gpu = backend.cuda(scratch.buffer());
  const Captured update(gpu.stream,
                        [&] { apply<float>(gpu, optimizer.with(Adam{}), set.as<float>(), grads); });
  update.replay();
  plain.apply(stored);
  EXPECT_EQ(optimizer.read(), plain.read());
  scratch.check_guards();
  return update.nodes();
}

TEST_P(Graph, ApplyHasAsManyNodesFor300TablesAsFor3) {
  EXPECT_EQ(nodes_of_apply(backend, 300), nodes_of_apply(backend, 3));
}

TEST_P(Graph, ATrainingStepFollowsTheRateAndHasAsManyNodesFor300TablesAsFor3) {
  for (const Bags::Layout layout : all_layouts) {
    EXPECT_EQ(nodes_of_a_training_step(backend, layout, 300),
              nodes_of_a_training_step(backend, layout, 3));
  }
}

TEST_P(Graph, EachReplayReportsToARecordMadeDuringTheCapture) {
  const DeviceMatrix table(Where::gpu, counting_table());
  DeviceBags bags(Where::gpu, one_bag({1, 4}));
  const DeviceMatrix out(Where::gpu, 1, 4);
  const Memory scratch(Where::gpu, forward_scratch_bytes(table.view(), bags.view, Mode::sum));
  Cuda gpu = backend.cuda(scratch.buffer());
  std::unique_ptr<CudaErrors> errors;
  const Captured lookup(gpu.stream, [&] {
    errors = std::make_unique<CudaErrors>();
    gpu.errors = *errors;
    forward(gpu, table.as<float>(), bags.view, Mode::sum, out.view());
  });
  ASSERT_NE(errors, nullptr);

  for (const std::int64_t bad : {6, 7}) {
    bags.indices.write({1, bad});
    lookup.replay();
    EXPECT_TRUE(errors->pending());
    EXPECT_TRUE(backend.throws<std::out_of_range>("index " + std::to_string(bad),
                                                  [&] { errors->synchronize(gpu.stream); }));
  }
  bags.indices.write({1, 4});
  lookup.replay();
  EXPECT_FALSE(errors->pending());
  EXPECT_EQ(out.read(), rows_of({7}));
}

TEST_P(Graph, AGroupSelectOfHundredsIsOneLaunch) {
  constexpr int members = CUDART_VERSION >= 12010 ? 281 : 34;
  const DeviceMatrix table(Where::gpu, counting_table());
  const DeviceIntegers indices(Where::gpu, Integers{4}, true);
  const DeviceMatrix out(Where::gpu, members, 4);
  std::vector<IndexSelect> group;
  group.reserve(members);
  for (int i = 0; i < members; ++i) {
    group.push_back({table.view(), indices.input(), out.view().block(i, 0, 1, 4)});
  }
  const Cuda gpu = backend.cuda({});
  const Captured select(gpu.stream, [&] { group_index_select(gpu, group); });
  group.clear();
  select.replay();
  EXPECT_EQ(select.nodes(), 1U);
  EXPECT_EQ(out.read(), rows_of(Numbers(members, 5)));
}

}  // namespace
}  // namespace cuembed::test

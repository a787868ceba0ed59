#include "support/device_set.hpp"

namespace cuembed::test {
namespace {

CUEMBED_TEST_SUITE(Cached, Where::cpu, Where::gpu);
CUEMBED_TEST_SUITE(CachedOnGpu, Where::gpu);

constexpr std::int64_t rows = 300;
constexpr Adam adam{0.8, 0.9, 0.125, 0.5};

/// A float32 table behind a cache, with all its memory between guard bytes.
class Cache {
 public:
  Cache(const Backend& backend, const Dense& table, std::int64_t cache_rows)
      : host(DeviceMatrix::guarded(host_of(backend), table)),
        backend_(backend),
        storage_(Memory::workspace(backend.where, cached_table_bytes(host.view(), cache_rows))),
        cached_(place(cache_rows)) {}

  static Where host_of(const Backend& backend) {
    return backend.where == Where::gpu ? Where::pinned : Where::cpu;
  }

  const CachedTable<float>& operator*() const { return cached_; }

  /// Calls `call(device, cached table)`.
  template <class F>
  void run(std::size_t scratch_bytes, const F& call) const {
    backend_.run(scratch_bytes, [&](const auto& device) { call(device, cached_); });
    storage_.check_guards();
  }

  Dense forward(const Batch& batch, Mode mode) const {
    const DeviceBags bags(backend_.where, batch);
    const DeviceMatrix out(backend_.where, batch.output_rows(mode), host.view().width);
    run(forward_scratch_bytes(cached_, bags.view, mode), [&](const auto& device, const auto& own) {
      cuembed::forward(device, own, bags.view, mode, out.view());
    });
    return out.read();
  }

  OwnedTransposed forward_and_transpose(const Batch& batch, Mode mode) const {
    const DeviceBags bags(backend_.where, batch);
    const DeviceMatrix out(backend_.where, batch.output_rows(mode), host.view().width);
    OwnedTransposed result{
        Memory::workspace(backend_.where, transposed_bytes(bags.view, mode, host.view().width))};
    run(forward_and_transpose_scratch_bytes(cached_, bags.view, mode),
        [&](const auto& device, const auto& own) {
          result.t = cuembed::forward_and_transpose(device, own, bags.view, mode, out.view(),
                                                    result.storage.buffer());
        });
    result.output = out.read();
    return result;
  }

  void prefetch(const Batch& batch) const {
    const DeviceBags bags(backend_.where, batch);
    run(prefetch_scratch_bytes(cached_, bags.view),
        [&](const auto& device, const auto& own) { cuembed::prefetch(device, own, bags.view); });
  }

  Dense flushed() const {
    run(0, [](const auto& device, const auto& own) { flush(device, own); });
    return host.read();
  }

  CacheStats stats() const {
    const Memory placed(backend_.where, sizeof(CacheStats));
    run(0, [&](const auto& device, const auto& own) {
      write_stats(device, own, reinterpret_cast<CacheStats*>(placed.data()));
    });
    CacheStats stats{};
    placed.read(&stats, sizeof(stats));
    return stats;
  }

  DeviceMatrix host;

 private:
  CachedTable<float> place(std::int64_t cache_rows) const {
    std::optional<CachedTable<float>> made;
    backend_.run(0, [&](const auto& device) {
      made.emplace(device, host.as<float>(), cache_rows, storage_.buffer());
    });
    return made.value();  // NOLINT(bugprone-unchecked-optional-access): the call has set it
  }

  const Backend& backend_;
  Memory storage_;
  CachedTable<float> cached_;
};

/// The rate and the step count of an optimizer whose state, if any, is with its table.
struct Schedule {
  explicit Schedule(Where where)
      : lr(where, rows_of({DeviceOptimizer::first_lr}, 1, {DType::float64})),
        steps(where, Integers{0}, true) {}

  template <class Rule>
  Optimizer<Rule> with(const Rule& rule) const {
    return {rule, nullptr, lr.as<double>().data, static_cast<std::int64_t*>(steps.view().data)};
  }

  DeviceMatrix lr;
  DeviceIntegers steps;
};

template <class Rule>
void step_on(const Backend& backend, const Cache& cache, const Optimizer<Rule>& optimizer,
             const OwnedTransposed& owned) {
  const DeviceMatrix gradient(backend.where, owned.output);
  cache.run(step_scratch_bytes(*cache, gradient.view(), owned.t.nnz()),
            [&](const auto& device, const auto& own) {
              step(device, optimizer, own, gradient.as<float>(), owned.t);
            });
}

TEST_P(Cached, LookupsHaveThePlainTablesBits) {
  for (const std::int64_t cache_rows : {1, 70, 300}) {
    const Dense table = random_matrix(rows, 12, {DType::float32, cache_rows % 3, cache_rows % 2});
    const Cache cache(backend, table, cache_rows);
    for (const auto& [name, batch, mode] : scenarios(20, 5, rows)) {
      SCOPED_TRACE(name);
      EXPECT_EQ(cache.forward(batch, mode), backend.forward(table, batch, mode));
    }
  }
}

TEST_P(Cached, TheWeightsGradientReadsBothPlaces) {
  const Dense table = random_matrix(rows, 20);
  const Cache cache(backend, table, 40);
  const Batch batch = randomly_weighted(random_batch(Bags::Layout::csr, 30, 6, rows));
  const Dense output = cache.forward(batch, Mode::mean);
  const DeviceBags bags(backend.where, batch);
  const DeviceMatrix gradient(backend.where, output);
  const DeviceMatrix out(backend.where, batch.nnz(), 1);
  cache.run(weights_grad_scratch_bytes(*cache, bags.view, Mode::mean),
            [&](const auto& device, const auto& own) {
              weights_grad(device, gradient.view(), own, bags.view, Mode::mean, out.floats());
            });
  EXPECT_EQ(out.read(), backend.weights_grad(output, table, batch, Mode::mean));
}

template <class Rule>
void expect_training_matches(const Backend& backend, const Rule& rule, std::int64_t width) {
  const Model model{{random_matrix(rows, width)}, {{0, Mode::mean}}};
  const DeviceSet plain(backend, model);
  const DeviceOptimizer expected(plain, rule);
  const Cache cache(backend, model.tables[0], 50);
  const Schedule schedule(backend.where);
  const DeviceMatrix state =
      DeviceMatrix::guarded(Cache::host_of(backend), {1, state_floats(rule, cache.host.view())});
  const Memory cached_state = Memory::workspace(backend.where, cached_state_bytes(rule, *cache));
  cache.run(0, [&](const auto& device, const auto& own) {
    carry_state(device, own, rule, state.as<float>().data, cached_state.buffer());
  });

  const auto batch = [](unsigned seed) {
    return random_batch(Bags::Layout::fixed, 40, 4, rows, seed);
  };
  for (unsigned seed = 1; seed <= 5; ++seed) {
    const OwnedTransposed owned = cache.forward_and_transpose(batch(seed), Mode::mean);
    if (seed % 2 == 0) cache.prefetch(batch(seed + 1));
    step_on(backend, cache, schedule.with(rule), owned);
    expected.step(owned.output, owned);
  }
  const Stored stored{random_matrix(3, width), Integers{7, 299, 7}};
  const DeviceMatrix values(backend.where, stored.values);
  const DeviceIntegers named(backend.where, Integers{7, 299, 7}, true);
  const StoredGrad grad{values.view(), named.input()};
  cache.run(apply_scratch_bytes({grad}), [&](const auto& device, const auto& own) {
    apply<float>(device, schedule.with(rule), own, grad);
  });
  expected.apply({stored});

  const Dense table = cache.flushed();
  EXPECT_TRUE((Trained{{table}, state.read(), schedule.steps.read()[0]} == expected.read()));
  const CacheStats stats = cache.stats();
  EXPECT_TRUE(stats.bypasses > 0 && stats.evictions > 0);
  cached_state.check_guards();
}

TEST_P(Cached, StateTravelsWithItsRow) {
  for (const std::int64_t width : {3, 16, 260}) {
    SCOPED_TRACE(width);
    expect_training_matches(backend, adam, width);
    expect_training_matches(backend, RowwiseAdagrad{0.5}, width);
    expect_training_matches(backend, Sgd{}, width);
  }
}

TEST_P(Cached, ASetMixesCachedAndPlainTables) {
  const Model model = random_model({"", {8, 20, 4}, {}}, {Mode::sum, Mode::mean});
  const Cache first(backend, model.tables[0], 9);
  std::vector<DeviceMatrix> others;
  std::vector<AnyTable<float>> tables{*first};
  for (std::size_t i = 1; i < model.tables.size(); ++i) {
    tables.emplace_back(others.emplace_back(backend.where, model.tables[i]).as<float>());
  }
  const Memory storage =
      Memory::workspace(backend.where, table_set_bytes(tables.size(), model.features.size()));
  const Batch batch = random_batch(model, Bags::Layout::csr, 20, 5);
  const DeviceBags bags(backend.where, batch);
  const DeviceMatrix out(backend.where, model.output_rows(batch), model.output_width());
  backend.run(0, [&](const auto& device) {
    const TableSet<float> set(device, tables, model.features, storage.buffer());
    backend.run(forward_scratch_bytes(set, bags.view),
                [&](const auto& same) { forward(same, set, bags.view, out.view()); });
  });
  EXPECT_EQ(out.read(), DeviceSet(backend, model).forward(batch));
}

TEST_P(Cached, AChangeReachesTheTableOnFlushAndTheCacheOnInvalidate) {
  Cache cache(backend, counting_table(), 2);
  const Schedule schedule(backend.where);
  step_on(backend, cache, schedule.with(Sgd{}),
          cache.forward_and_transpose(one_bag({3}), Mode::sum));
  EXPECT_EQ(cache.host.read(), counting_table());
  EXPECT_FLOAT_EQ(cache.flushed().at(3, 0), 4 - 4 * DeviceOptimizer::first_lr);

  cache.host.write(rows_of({9, 9, 9, 9, 9, 9}));
  cache.run(0, [](const auto& device, const auto& own) { invalidate(device, own); });
  EXPECT_EQ(cache.forward(one_bag({3, 3}), Mode::sum), rows_of({18}));
  const CacheStats stats = cache.stats();
  EXPECT_EQ((Integers{stats.hits, stats.misses, stats.write_backs}), (Integers{1, 2, 1}));
}

TEST_P(Cached, BadCallsAreRefusedAndTheNextWorks) {
  const Cache cache(backend, counting_table(), 2);
  EXPECT_TRUE(backend.throws<std::out_of_range>("6", [&] { cache.prefetch(one_bag({1, 6})); }));
  const OwnedTransposed owned = cache.forward_and_transpose(one_bag({1}), Mode::sum);
  const Schedule schedule(backend.where);
  EXPECT_TRUE(backend.throws<std::invalid_argument>(
      "carry_state", [&] { step_on(backend, cache, schedule.with(adam), owned); }));
  EXPECT_TRUE(backend.throws<std::invalid_argument>("the cache needs", [&] {
    cache.run(0, [&](const auto& device, const auto& own) {
      static_cast<void>(CachedTable<float>(device, own.table(), 2, Buffer{}));
    });
  }));
  EXPECT_EQ(cache.forward(one_bag({1, 4}), Mode::sum), rows_of({7}));
}

TEST_P(CachedOnGpu, PageableMemoryIsRefused) {
  const DeviceMatrix table(Where::cpu, counting_table());
  const Memory storage(Where::gpu, cached_table_bytes(table.view(), 2));
  EXPECT_TRUE(backend.throws<std::invalid_argument>("cudaHostRegister", [&] {
    backend.run(0, [&](const auto& device) {
      static_cast<void>(CachedTable<float>(device, table.as<float>(), 2, storage.buffer()));
    });
  }));
}

}  // namespace
}  // namespace cuembed::test

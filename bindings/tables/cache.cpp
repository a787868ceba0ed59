#include "tables/cache.hpp"

#include <nanobind/stl/unique_ptr.h>

#include "cuembed/detail/cpu/runtime/process.hpp"
#include "ops/batch.hpp"
#include "ops/operations.hpp"
#include "tables/table.hpp"

namespace cuembed::python {
namespace {

using detail::cpu::process_id;

/// A cache on the CPU flushes after this many updates, so that a killed process does not leave a
/// mapped file with its cold rows trained and its hot rows not.
constexpr std::int64_t most_unflushed_cpu_updates = 64;

/// Releases the GIL while it waits, since the thread that holds the lock may need it.
void wait_for(std::unique_lock<std::recursive_mutex>& lock) {
  if (lock) return;
  const nb::gil_scoped_release released;
  lock.lock();
}

gpu::Pinned pin(const Call& call, const detail::Region& memory, bool is_read_only) {
  if (!call.device().on_gpu() || memory.rows == 0 || memory.bytes == 0) return {};
  try {
    return gpu::pin(memory.first, memory.end(), is_read_only);
  } catch (const CudaError& error) {
    call.fail(PyExc_RuntimeError, memory.name, " cannot be pinned for the GPU (", error.what(),
              "); it must fit in RAM, and a mapped file needs device=\"cpu\" or a copy");
  }
}

/// `example` is an array on the cache's device.
std::unique_ptr<BoundCache> make_cache(nb::handle frameworks, nb::handle table_object,
                                       nb::handle cache_rows, nb::handle example,
                                       nb::handle stream) {
  const Argument given = primary_array({table_object, "host_table"});
  Call on_host("CachedTable", frameworks, {given}, nb::none());
  on_host.require(!on_host.device().on_gpu(), "host_table is on device ", on_host.device().text(),
                  ", expected the CPU; a table on the GPU needs no cache");
  ImportedTable table = import_table(on_host, {table_object, given.name});
  const auto rows = read_integer(on_host, {cache_rows, "cache_rows"});
  if (!rows) on_host.fail(PyExc_TypeError, "cache_rows is None, expected an integer");
  Call call("CachedTable", frameworks, {{example, "the cache"}}, stream);
  return std::make_unique<BoundCache>(call, std::move(table.array), table.description,
                                      on_host.framework_of(given), *rows);
}

void call_prefetch(nb::handle frameworks, BoundCache& cache, const nb::tuple& bags_tuple,
                   nb::handle stream) {
  const BatchArguments given(bags_tuple);
  Call call("prefetch", frameworks, {given.indices, cache.primary()}, stream);
  BoundCache::Lease lease(cache, call);
  const detail::Tables table(cache.cache(), Mode::concat);
  const Batch batch(call, given, table);
  const auto scratch_bytes = [&] { return detail::cuda::prefetch_scratch(table, batch.bags()); };
  if constexpr (gpu::is_built) {
    if (call.device().on_gpu() && !cache.is_in_graph()) {
      // The slots are given out on the caller's stream, which may then reuse the indices.
      const Array scratch = call.allocate_bytes(scratch_bytes());
      const Cuda device{call.stream(), scratch.bytes(),
                        gpu::error_record(call.device().gpu, call.stream())};
      const gpu::Stream background = gpu::background_stream(call.device().gpu);
      detail::run_prefetch<Cuda>(device, table, batch.bags(), [&] {
        gpu::order(device.stream, background);
        lease.continue_on(background);
        return Cuda{background, {}, device.errors};
      });
      gpu::keep_until_done(background, {scratch.object()});
      return call.finish();
    }
  }
  call.run(scratch_bytes, [&](auto device) {
    detail::run_prefetch<decltype(device)>(device, table, batch.bags(), [&] { return device; });
  });
}

/// Runs `operation(device)` with the cache leased, and waits for it.
template <class Operation>
void run_and_wait(Call& call, BoundCache& cache, const Operation& operation) {
  call.refuse_under_capture("the call", "waits for the GPU");
  const BoundCache::Lease lease(cache, call);
  // A graph may have been replayed on any stream.
  if (cache.is_in_graph()) gpu::wait_for_device();
  call.run(no_scratch, operation);
  call.wait();
}

void call_flush(nb::handle frameworks, BoundCache& cache, nb::handle stream) {
  Call call("flush", frameworks, {cache.primary()}, stream);
  run_and_wait(call, cache, [&](const auto& device) {
    detail::run_flush(device, *cache.cache());
    cache.mark_clean();
  });
}

void call_invalidate(nb::handle frameworks, BoundCache& cache, nb::handle stream) {
  Call call("invalidate", frameworks, {cache.primary()}, stream);
  run_and_wait(call, cache, [&](const auto& device) {
    detail::run_invalidate(device, *cache.cache());
    cache.mark_clean();
  });
}

nb::tuple call_stats(nb::handle frameworks, BoundCache& cache, nb::handle stream) {
  Call call("stats", frameworks, {cache.primary()}, stream);
  const Array on_device = call.allocate({sizeof(CacheStats) / sizeof(std::int64_t)}, "int64");
  run_and_wait(call, cache, [&](const auto& device) {
    detail::run_write_stats(device, *cache.cache(), static_cast<CacheStats*>(on_device.data()));
  });
  CacheStats stats{};
  call.read(&stats, on_device.data(), sizeof(stats));
  return nb::make_tuple(stats.hits, stats.misses, stats.bypasses, stats.prefetches, stats.evictions,
                        stats.write_backs);
}

}  // namespace

BoundCache::BoundCache(Call& call, Array table, detail::Table rows, const Framework& framework,
                       std::int64_t cache_rows)
    : table_(std::move(table)),
      matrix_(table_.matrix()),
      memory_(detail::region_of_table("host_table", rows)),
      framework_(framework),
      device_(call.device()),
      process_(process_id()) {
  PersistentArrays::refuse_under_capture(call);
  storage_ = call.allocate_bytes(detail::cache_bytes(rows, cache_rows));
  call.require(table_.is_aligned() || !device_.on_gpu(),
               "host_table is not aligned to the size of its elements, so a GPU cannot read it; "
               "pass a copy of it, or device=\"cpu\"");
  pinned_ = pin(call, memory(), table_.is_read_only());
  rows.matrix.data = pinned_.on_device(matrix_.data);
  call.run(no_scratch, [&](const auto& device) {
    cache_ = detail::run_make_cache(device, rows, cache_rows, storage_.bytes());
  });
  persistent_ = PersistentArrays(call, "the cache", nb::make_tuple(storage_.object()));
  is_shared_ = remember_cache(*this);
}

BoundCache::Lease::Lease(BoundCache& cache, Call& call)
    : cache_(cache), lock_(cache.mutex_, std::defer_lock) {
  cache.sync_other_caches(Access::read);
  const bool is_idle = lock_.try_lock();
  if (!call.device().on_gpu() && !cache.adopt_after_fork(is_idle)) {
    call.fail(PyExc_RuntimeError, "this process was forked while the table's cache ",
              is_idle ? "had changes that were not flushed" : "was in use by another thread",
              "; flush() it and leave it idle for the fork");
  }
  wait_for(lock_);
  cache.may_hold_rows_ = true;
  cache.check_device(call);
  call.require(cache.is_unmoved(),
               "the table behind a cache no longer has the memory, shape or type that it was given "
               "with, as after tensor.data = ... or share_memory_(); make the CachedTable again");
  if (!call.device().on_gpu()) return;
  cache.persistent_.use_in(call);
  if (cache.state_) cache.state_->persistent.use_in(call);
  if (call.is_capturing()) {
    if (!cache.is_in_graph_) gpu::wait_quietly(gpu::background_stream(call.device().gpu));
    cache.is_in_graph_ = true;
    call.hold(nb::find(&cache));
    return;
  }
  if (cache.last_use_) cache.last_use_->order_before(call.stream());
  stream_ = call.stream();
}

BoundCache::Lease::~Lease() {
  try {
    if (lock_ && stream_) cache_.last_use_ = gpu::Event(*stream_);
  } catch (const CudaError&) {  // NOLINT(bugprone-empty-catch): the next call meets it again
  }
}

void BoundCache::check_device(const Call& call) const {
  call.require(!(call.device() != device_), "the table's cache is on device ", device_.text(),
               ", but the other arrays are on ", call.device().text());
}

// A forked child would wait for a thread that it does not have, or evict the rows as they were at
// the fork over newer ones in a shared file.
bool BoundCache::adopt_after_fork(bool is_idle) {
  if (is_idle && unflushed_updates_ == 0 && !device_.on_gpu()) process_ = process_id();
  return process_ == process_id();
}

bool BoundCache::is_unmoved() const {
  if (!framework_.swaps_memory) return true;
  const std::optional<Array> now = Array::peek(table_.object(), framework_.api);
  return !now || now->is_same_view(table_, matrix_);
}

std::shared_ptr<CarriedState> BoundCache::make_state(Call& call, const detail::BuiltInRule& rule,
                                                     Array host) const {
  detail::Arena arena;
  arena.take<float>(state_floats(rule, cache_->view.cached.rows));
  const std::size_t bytes = arena.bytes_needed();
  if (bytes == 0) return nullptr;
  auto state = std::make_shared<CarriedState>();
  state->shape = rule.shape;
  state->storage = call.allocate_bytes(bytes);
  state->pinned = pin(call, detail::region("the optimizer's state", host.bytes()), false);
  state->floats = static_cast<float*>(state->pinned.on_device(host.data()));
  state->host = std::move(host);
  state->persistent = PersistentArrays(call, "the cache", nb::make_tuple(state->storage.object()));
  return state;
}

void BoundCache::carry(Call& call, const std::shared_ptr<CarriedState>& state) {
  // An optimizer without state leaves another's state in the cache, unless that one was deleted.
  const bool is_orphan = state_.use_count() == 1 && !state_->is_in_graph && !call.is_capturing();
  if (state != state_ && (state || is_orphan)) {
    call.refuse_under_capture("a change of a cached table's optimizer", "waits for the GPU");
    call.require(!state_ || !state_->is_in_graph,
                 "a CUDA graph updates this cached table by another optimizer, whose state must "
                 "stay with its rows; make the CachedTable again");
    const CarriedState none{};
    const CarriedState& next = state ? *state : none;
    call.run(no_scratch, [&](const auto& device) {
      detail::run_carry_state(device, *cache_, next.shape, next.floats,
                              state ? next.storage.bytes() : Buffer{});
    });
    // The old state lives until its rows have been written back.
    const std::shared_ptr<CarriedState> old = std::exchange(state_, state);
    call.wait();
  }
  if (state && call.is_capturing()) state->is_in_graph = true;
}

void BoundCache::mark_written() {
  was_updated_ = true;
  count_write();
  ++unflushed_updates_;
  if (!device_.on_gpu() && unflushed_updates_ >= most_unflushed_cpu_updates) sync_host(false);
  framework_.adapter.attr("mark_written")(table_.object());
}

void BoundCache::sync_host(bool empties) {
  std::unique_lock<std::recursive_mutex> lock(mutex_, std::try_to_lock);
  if (!adopt_after_fork(lock.owns_lock())) return;
  wait_for(lock);
  if (is_in_graph_ || unflushed_updates_ > 0 || (empties && may_hold_rows_)) write_back(empties);
}

void BoundCache::close() { write_back(false); }

void BoundCache::write_back(bool empties) {
  const bool flushes = was_updated_ && (is_in_graph_ || unflushed_updates_ > 0) && is_unmoved();
  const auto run = [&](const auto& device) {
    if (flushes) detail::run_flush(device, *cache_);
    if (empties) detail::run_invalidate(device, *cache_);
  };
  if (!device_.on_gpu()) {
    run(Cpu{cpu_threads()});
  } else if constexpr (gpu::is_built) {
    const gpu::DeviceGuard guard(device_.gpu);
    const gpu::Stream background = gpu::background_stream(device_.gpu);
    if (is_in_graph_) gpu::wait_for_device();
    if (last_use_) last_use_->order_before(background);
    run(Cuda{background, {}, gpu::error_record(device_.gpu, background)});
    gpu::wait_quietly(background);
  }
  mark_clean();
  if (empties) may_hold_rows_ = false;
}

void bind_cache(nb::module_& module) {
  nb::class_<BoundCache>(module, "Cache")
      .def("close", &BoundCache::close)
      .def("sync_host", &BoundCache::sync_host)
      .def("count_write", &BoundCache::count_write)
      .def_prop_ro("version", &BoundCache::version)
      .def_prop_ro("slots",
                   [](const BoundCache& cache) { return cache.cache()->view.slot_count(); });
  define(module, "cache", make_cache);
  module.def("sync_caches", [](std::intptr_t first, std::intptr_t end, bool will_write) {
    sync_caches({"", first, 1, end - first, end - first},
                will_write ? Access::write : Access::read);
  });
  define(module, "prefetch", call_prefetch);
  define(module, "flush", call_flush);
  define(module, "invalidate", call_invalidate);
  define(module, "cache_stats", call_stats);
}

}  // namespace cuembed::python

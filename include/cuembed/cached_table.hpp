/// A table in host memory with its hot rows on the GPU or, on the CPU, a table in a mapped file
/// with its hot rows in RAM. It stands wherever a `Matrix` does, and gives the same bits.
///
///     cuembed::CachedTable<float> cached(device, host_table, cache_rows, storage);
///     cuembed::forward(device, cached, bags, cuembed::Mode::sum, out);
///
/// Only a forward admits rows. It fetches each missing one once, and writes a changed row back when
/// it evicts it. A row that finds no slot is read and updated where it lies. The table is up to
/// date only after `flush`.
///
/// Every call on a cache changes it, forward too. So no two may run at once: order them on one
/// stream, or by events. None waits for the GPU, and all can be captured into a graph.
#pragma once

#include "cuembed/detail/tables/cache/layout.hpp"
#include "cuembed/forward.hpp"
#include "cuembed/optimizers.hpp"
#include "cuembed/weights_grad.hpp"

#if !defined(CUEMBED_PRECOMPILED)
#include "cuembed/detail/ops/cache.hpp"
#endif

namespace cuembed {

/// The storage of a `CachedTable`: its rows, and 12 bytes for each. Reads only sizes and types.
inline std::size_t cached_table_bytes(InMatrix table, std::int64_t cache_rows) {
  return detail::cache_bytes(table, cache_rows);
}

inline std::size_t cached_table_bytes(const QuantizedMatrix& table, std::int64_t cache_rows) {
  return detail::cache_bytes(table, cache_rows);
}

/// A handle: its copies, and the sets that it is in, share one cache. T is const for a table that
/// is only read, and `Quantized` for a `QuantizedMatrix`, which has only `forward`.
template <class T>
class CachedTable {
 public:
  using Rows = std::conditional_t<std::is_same_v<T, Quantized>, QuantizedMatrix, Matrix<T>>;

  /// For a `Cuda`, `table` is pinned memory. `storage` has `cached_table_bytes` on `device`. Both
  /// must outlive the cache, which starts empty. `cache_rows` is rounded up by less than 32, and
  /// with the table's rows stays below 2^32 - 33.
  template <class Device>
  CachedTable(const Device& device, Rows table, std::int64_t cache_rows, Buffer storage)
      : table_(table), cache_(detail::run_make_cache(device, table, cache_rows, storage)) {}

  Rows table() const { return table_; }
  /// The rows that the cache can hold.
  std::int64_t slots() const { return cache_->view.slot_count(); }
  /// For the library's own use.
  const std::shared_ptr<detail::Cache>& cache() const { return cache_; }

 private:
  Rows table_;
  std::shared_ptr<detail::Cache> cache_;
};

template <class Device, class T>
CachedTable(const Device&, Matrix<T>, std::int64_t, Buffer) -> CachedTable<T>;
template <class Device>
CachedTable(const Device&, QuantizedMatrix, std::int64_t, Buffer) -> CachedTable<Quantized>;

/// Fetches the rows of a coming batch, on a few multiprocessors, so that it can run beside other
/// work. It evicts no row of the last forward, nor one that was prefetched since the forward
/// before.
template <class Device, class T>
void prefetch(const Device& device, const CachedTable<T>& cached, const Bags& bags) {
  detail::run_prefetch<Device>(device, detail::Tables(cached), bags, [&] { return device; });
}

/// Writes the changed rows, with their state, to the table. They stay in the cache.
template <class Device, class T>
void flush(const Device& device, const CachedTable<T>& cached) {
  detail::run_flush(device, *cached.cache());
}

/// Empties the cache, for when the table or its state has been written to. Changes since the last
/// `flush` are dropped.
template <class Device, class T>
void invalidate(const Device& device, const CachedTable<T>& cached) {
  detail::run_invalidate(device, *cached.cache());
}

/// For a `Cuda`, `stats` is in device memory or pinned.
template <class Device, class T>
void write_stats(const Device& device, const CachedTable<T>& cached, CacheStats* stats) {
  detail::run_write_stats(device, *cached.cache(), stats);
}

/// The storage for `carry_state`, on the cache's device.
template <class Rule, class T>
std::size_t cached_state_bytes(const Rule& rule, const CachedTable<T>& cached) {
  detail::Arena arena;
  arena.take<float>(state_floats(rule, cached.cache()->view.cached.rows));
  return arena.bytes_needed();
}

/// From now on each row travels with its state of this rule, and updates use that in place of
/// `Optimizer::state`. `state` has `state_floats(rule, cached.table())` numbers and lies where the
/// table does. The cache is first flushed and emptied. A graph of an earlier update must not be
/// replayed afterwards.
template <class Device, class T, class Rule>
void carry_state(const Device& device, const CachedTable<T>& cached, const Rule& rule, float* state,
                 Buffer storage) {
  detail::run_carry_state(device, *cached.cache(), detail::any_rule(rule).shape, state, storage);
}

/// The `Cuda::scratch` of `prefetch`. The other calls of this header need none. For those of other
/// headers, pass the `CachedTable` to their `*_scratch_bytes` too, and not the table behind it.
template <class T>
std::size_t prefetch_scratch_bytes(const CachedTable<T>& cached, const Bags& bags) {
  return detail::cuda::prefetch_scratch(detail::Tables(cached), bags);
}

}  // namespace cuembed

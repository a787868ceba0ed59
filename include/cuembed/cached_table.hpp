/// A table in host memory with its hot rows on the GPU or, on the CPU, a table in a mapped file
/// with its hot rows in RAM. It stands wherever a `Matrix` does, and gives the same bits.
///
///     cuembed::CachedTable<float> cached(device, host_table, cache_rows, storage);
///     cuembed::forward(device, cached, bags, cuembed::Mode::sum, out);
///
/// A forward fetches each missing row once, and writes a changed row back when it evicts it. A row
/// that finds no slot is read and updated where it lies. The table is up to date only after
/// `flush`.
///
/// Every call on a cache changes it, forward too. So no two may run at once: order them on one
/// stream, or by events. None waits for the GPU, and all can be captured into a graph.
#pragma once

#include "cuembed/detail/tables/cache/layout.hpp"
#include "cuembed/forward.hpp"
#include "cuembed/optimizers.hpp"
#include "cuembed/weights_grad.hpp"

namespace cuembed {

/// The storage of a `CachedTable`: its rows, and 12 bytes for each. Reads only sizes and types.
inline std::size_t cached_table_bytes(InMatrix table, std::int64_t cache_rows) {
  detail::Arena arena;
  detail::lay_out_cache(arena, table, cache_rows);
  return arena.bytes_needed();
}

/// A handle: its copies, and the sets that it is in, share one cache. T is const for a table that
/// is only read.
template <class T>
class CachedTable {
 public:
  /// For a `Cuda`, `table` is pinned memory. `storage` has `cached_table_bytes` on `device`. Both
  /// must outlive the cache, which starts empty. `cache_rows` is rounded up by less than 32, and
  /// with the table's rows stays below 2^32 - 33.
  template <class Device>
  CachedTable(const Device& device, Matrix<T> table, std::int64_t cache_rows, Buffer storage)
      : table_(table),
        layout_(detail::SetLayout::of_given(
            detail::run_place_cache(device, table, cache_rows, storage))) {}

  Matrix<T> table() const { return table_; }
  /// The rows that the cache can hold.
  std::int64_t slots() const { return detail::SetAccess::cache_of(layout_).view.slot_count(); }
  /// For the library's own use.
  const detail::SetLayout& layout() const { return layout_; }

 private:
  Matrix<T> table_;
  detail::SetLayout layout_;
};

/// Fetches the rows of a coming batch, on a few multiprocessors, so that it can run beside other
/// work. It evicts no row of the last forward, nor one that was prefetched since the forward
/// before.
template <class Device, class T>
void prefetch(const Device& device, const CachedTable<T>& cached, const Bags& bags) {
  detail::run_prefetch<Device>(device, cached.layout(), bags, [&] { return device; });
}

/// Writes the changed rows, with their state, to the table. They stay in the cache.
template <class Device, class T>
void flush(const Device& device, const CachedTable<T>& cached) {
  detail::run_flush(device, cached.layout());
}

/// Empties the cache, for when the table or its state has been written to. Changes since the last
/// `flush` are dropped.
template <class Device, class T>
void invalidate(const Device& device, const CachedTable<T>& cached) {
  detail::run_invalidate(device, cached.layout());
}

/// For a `Cuda`, `stats` is in device memory or pinned.
template <class Device, class T>
void write_stats(const Device& device, const CachedTable<T>& cached, CacheStats* stats) {
  detail::run_write_stats(device, cached.layout(), stats);
}

/// The storage for `carry_state`, on the cache's device.
template <class Rule, class T>
std::size_t cached_state_bytes(const Rule& rule, const CachedTable<T>& cached) {
  detail::Arena arena;
  detail::take_cached_state(
      arena, detail::SetAccess::cache_of(cached.layout()).view,
      detail::state_shape(detail::rule_for<float>(rule), cached.table().width));
  return arena.bytes_needed();
}

/// From now on each row travels with its state of this rule, and updates use that in place of
/// `Optimizer::state`. `state` has `state_floats(rule, cached.table())` numbers and lies where the
/// table does. The cache is first flushed and emptied. A graph of an earlier update must not be
/// replayed afterwards.
template <class Device, class T, class Rule>
void carry_state(const Device& device, const CachedTable<T>& cached, const Rule& rule, float* state,
                 Buffer storage) {
  detail::run_carry_state(device, cached.layout(),
                          detail::state_shape(detail::rule_for<float>(rule), cached.table().width),
                          state, storage);
}

// The calls of forward.hpp, weights_grad.hpp and optimizers.hpp. Only forward admits rows.

template <class Device, class T>
void forward(const Device& device, const CachedTable<T>& cached, const Bags& bags, Mode mode,
             OutMatrix out, Sums sums = Sums::wide) {
  detail::run_forward(device, detail::as_input(cached.table()), bags, mode, out, sums, nullptr,
                      &cached.layout());
}

template <class Device, class T>
Transposed forward_and_transpose(const Device& device, const CachedTable<T>& cached,
                                 const Bags& bags, Mode mode, OutMatrix out, Buffer storage,
                                 Sums sums = Sums::wide) {
  return detail::run_forward(device, detail::as_input(cached.table()), bags, mode, out, sums,
                             &storage, &cached.layout());
}

template <class Device, class T>
void weights_grad(const Device& device, InMatrix grad_output, const CachedTable<T>& cached,
                  const Bags& bags, Mode mode, OutFloats out) {
  detail::run_weights_grad(device, grad_output, detail::as_input(cached.table()), bags, mode, out,
                           &cached.layout());
}

template <class Device, class Rule, class T, class G>
void step(const Device& device, const Optimizer<Rule>& optimizer, const CachedTable<T>& cached,
          Matrix<G> grad_output, const Transposed& t) {
  static_assert(!std::is_const_v<T>, "an update writes to the table");
  detail::run_step(device, detail::update_of<G>(optimizer), cached.layout(),
                   detail::as_input(grad_output), t);
}

template <class G, class Device, class Rule, class T>
void apply(const Device& device, const Optimizer<Rule>& optimizer, const CachedTable<T>& cached,
           const StoredGrad& grad) {
  static_assert(!std::is_const_v<T>, "an update writes to the table");
  detail::run_apply<Device, detail::Element<G>>(device, detail::update_of<G>(optimizer),
                                                cached.layout(), {grad});
}

// The `Cuda::scratch` of these calls. That of `apply` is as for any table, and the others need
// none.

template <class T>
std::size_t prefetch_scratch_bytes(const CachedTable<T>& cached, const Bags& bags) {
  return detail::cuda::cache_scratch(cached.layout(), bags, detail::Purpose::prefetch);
}

template <class T>
std::size_t forward_scratch_bytes(const CachedTable<T>& cached, const Bags& bags, Mode mode) {
  return forward_scratch_bytes(cached.table(), bags, mode) +
         detail::cuda::cache_scratch(cached.layout(), bags, detail::Purpose::forward);
}

template <class T>
std::size_t forward_and_transpose_scratch_bytes(const CachedTable<T>& cached, const Bags& bags,
                                                Mode mode) {
  return forward_and_transpose_scratch_bytes(cached.table(), bags, mode) +
         detail::cuda::cache_scratch(cached.layout(), bags, detail::Purpose::forward);
}

template <class T>
std::size_t weights_grad_scratch_bytes(const CachedTable<T>& cached, const Bags& bags, Mode mode) {
  return weights_grad_scratch_bytes(bags, mode) +
         detail::cuda::cache_scratch(cached.layout(), bags, detail::Purpose::peek);
}

template <class T>
std::size_t step_scratch_bytes(const CachedTable<T>& cached, InMatrix grad_output,
                               std::int64_t nnz) {
  return step_scratch_bytes(cached.layout(), grad_output, nnz);
}

}  // namespace cuembed

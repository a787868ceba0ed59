/// A table that is looked up by raw 64-bit ids, and gives a row to each new one. It stands wherever
/// a `Matrix` does in `forward`, `weights_grad`, `step` and a `TableSet`.
///
///     cuembed::DynamicTable<float> table(device, width);
///     table.reserve(device, 1'000'000);
///     auto t = cuembed::forward_and_transpose(device, table, bags, mode, out, storage);
///     cuembed::step(device, optimizer, table, grad_output, t);
///
/// Only `forward_and_transpose` admits ids. To any other call an id without a row is absent, like
/// padding. Which row an id gets depends on the calls alone, on either back end.
///
/// The caller reserves. A batch whose new ids do not fit admits none, marks its transpose as faulty
/// and is a `TableFull` error, which the GPU records for `CudaErrors`. With `max_rows`, new ids
/// evict others instead, but no row that was named since the last update or `unpin`. A transpose
/// that names a row which was since evicted or removed is a `std::invalid_argument`, and changes
/// nothing.
///
/// No two calls on a table may run at once if one changes it: order them on one stream, or by
/// events. The calls that say so allocate or wait. All others can be captured into a graph.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "cuembed/detail/ops/dynamic/declarations.hpp"
#include "cuembed/forward.hpp"
#include "cuembed/init.hpp"
#include "cuembed/optimizers.hpp"
#include "cuembed/weights_grad.hpp"

#if !defined(CUEMBED_PRECOMPILED)
#include "cuembed/detail/ops/dynamic/edits.hpp"
#endif

namespace cuembed {

/// A handle: its copies, the sets that it is in and their transposes share one table. The table
/// owns its memory, and throws `std::bad_alloc` with nothing lost if there is none left.
template <class T>
class DynamicTable {
 public:
  /// It allocates and waits. See detail/tables/dynamic/dynamic.hpp for the options.
  template <class Device>
  DynamicTable(const Device& device, std::int64_t width, const DynamicOptions& options = {}) {
    detail::require(width >= 1, detail::Operation::dynamic_table, "width is ", width,
                    ", expected 1 or more");
    detail::run_make_dynamic(device, *table_, width, detail::dtype_of<T>(), options);
  }

  std::int64_t width() const { return table_->view.rows.width; }
  /// The ids that it can hold without another `reserve`.
  std::int64_t capacity() const { return table_->capacity(); }

  /// Makes room for this many ids in all, with their optimizers' state. It allocates and waits. The
  /// rows may move, so make each `TableSet` of this table again, and capture each graph again.
  /// Transposes stay valid.
  template <class Device>
  void reserve(const Device& device, std::int64_t rows) const {
    detail::run_reserve(device, *table_, rows);
  }

  /// It waits.
  template <class Device>
  DynamicStats stats(const Device& device) const {
    return detail::stats_of(*table_, detail::run_read_counters(device, *table_));
  }

  /// All the ids, ascending, on the host. It waits.
  template <class Device>
  std::vector<std::int64_t> ids(const Device& device) const {
    std::vector<std::int64_t> all = detail::run_list_ids(device, *table_).ids;
    std::sort(all.begin(), all.end());
    return all;
  }

  /// Copies the row of each of `out.rows` ids. One that has none is an `UnknownId` error.
  template <class Device>
  void rows(const Device& device, InIntegers ids, Matrix<T> out) const {
    detail::run_read_rows(device, alone(), ids, out);
  }

  /// Writes the row of each of `values.rows` ids, and admits those that are new, whatever
  /// `admit_after` says. Of an id's rows the last is kept. If they do not all fit, nothing changes.
  template <class Device>
  void assign(const Device& device, InIntegers ids, InMatrix values) const {
    detail::run_assign(device, alone(), ids, values);
  }

  /// Frees the rows of these ids. It ignores those that have none.
  template <class Device>
  void remove(const Device& device, InIntegers ids, std::int64_t count) const {
    detail::run_remove(device, alone(), ids, count);
  }

  /// The `Cuda::scratch` of those three calls.
  std::size_t scratch_bytes(std::int64_t count) const {
    return detail::edit_scratch(alone(), count);
  }

  /// Lets the rows of the lookups so far be evicted. Call it when their update is not to come.
  template <class Device>
  void unpin(const Device& device) const {
    detail::run_unpin(device, alone());
  }

  /// A handle through which no lookup admits, counts or pins an id.
  DynamicTable frozen() const {
    DynamicTable other = *this;
    other.is_frozen_ = true;
    return other;
  }
  bool is_frozen() const { return is_frozen_; }

  /// For the library's own use.
  const std::shared_ptr<detail::Dynamic>& dynamic() const { return table_; }

 private:
  detail::Tables alone() const { return detail::Tables({table_, false}, Mode::concat); }

  std::shared_ptr<detail::Dynamic> table_ = std::make_shared<detail::Dynamic>();
  bool is_frozen_ = false;
};

/// From now on the table keeps this optimizer's state for each of its rows, in place of
/// `Optimizer::state`, and starts it afresh for each new id. An optimizer is known by the address
/// of its `step_count`; a second call for one resets its state. It allocates and waits.
template <class Device, class T, class Rule>
void carry_state(const Device& device, const DynamicTable<T>& table,
                 const Optimizer<Rule>& optimizer) {
  detail::run_carry_state(device, *table.dynamic(), optimizer.step_count,
                          detail::any_rule(optimizer.rule).shape, state_arrays(optimizer.rule));
}

/// Frees that state. It waits.
template <class Device, class T, class Rule>
void drop_state(const Device& device, const DynamicTable<T>& table,
                const Optimizer<Rule>& optimizer) {
  detail::run_drop_state(device, *table.dynamic(), optimizer.step_count);
}

}  // namespace cuembed

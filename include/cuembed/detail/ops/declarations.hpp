// The operations behind the public calls, each written once for both back ends.
//
// With CUEMBED_PRECOMPILED a file sees only these declarations and links their instantiations,
// which is how the bindings and the tests avoid compiling the kernels again.
//
// A back end is a context type, made from `(device, operation)`. It has `on_gpu` and `report`, and
// `take<T>(count)`, `mark()` and `rewind(mark)` for scratch arrays. These functions take it first,
// and are found by argument-dependent lookup:
//
//   check_entries(lookups)               throws on a bad entry, unless the kernels report them
//   check_bags(lookups)                  the same for offsets and bag ids that no kernel checks
//   fill_bad_bags(job)                   follows a forward; see tables/bad_bags.hpp
//   group_by_bag(lookups)                returns COO bags as CSR ones, with `order` set
//   sort_by_row(lookups, transposed)     fills all of a transpose but its totals and winners
//   may_overlap_sort(keys, is_set), sort_before_pooling(has_parts, sort),
//   overlap_sort_with_pooling(bytes)
//   gather_reduce(segments, source, reducer, sink)   on `Lookups`, `RaggedLookups` or `RunSegments`
//   gather_reduce_parts(parts, shape, reducer)       see engine/parts.hpp
//   upload(values, destination), zero_gradients(gradients, uploaded), zero_rows(out)
//   zero_unnamed_rows(out, transposed)   may clear the named rows too
//   copy_rows(job, out), reduce_rows(lookups, job)   see engine/row_jobs.hpp
//   copy_group(group, nan_if_bad), for_each(count, function)
//   score_rows(source, vector, out), score_columns(source, vector, out)
//   run_row_teams(rows, width, job)      see engine/row_teams.hpp
//   run_list(size, mapping, job)         see tables/cache/lists.hpp
//   check_reachable(region)              throws if the device cannot read that host memory
//   run_program(size, program), run_phase(size, program)   see engine/programs.hpp
//   grow(memory, bytes)                  see base/growing_memory.hpp
//   make_shared_word(), zero_bytes(first, bytes), read_back(host, from, bytes), wait_for()
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "cuembed/detail/base/devices.hpp"
#include "cuembed/detail/optim/registry.hpp"
#include "cuembed/detail/tables/merged_batch.hpp"
#include "cuembed/detail/tables/stored_grads.hpp"

namespace cuembed {

struct IndexSelect;
template <class T>
struct IndexAdd;
struct Window;

namespace init {
struct Distribution;
struct Rows;
}  // namespace init

}  // namespace cuembed

namespace cuembed::detail {

template <class Void>
struct UntypedDense;

/// The `CallTraits` of an argument's type.
template <class Argument>
using TraitsOf = decltype(traits_for(std::declval<const Argument&>()));

/// What a driver is instantiated for. The precompiled library has each once, for all tables.
#if defined(CUEMBED_PRECOMPILED)
template <class Argument, class AnyBags = Bags>
using CompiledFor = AnyTraits;
#else
template <class Argument, class AnyBags = Bags>
using CompiledFor = typename TraitsOf<Argument>::template WithBags<AnyBags>;
#endif

/// With a `Buffer` for `storage`, this also makes and returns the transpose. With `nullptr`, the
/// sort is not even compiled.
template <class Traits, class Device, class Storage>
Transposed run_forward(const Device& device, const Tables& tables, const Bags& bags, OutMatrix out,
                       Sums sums, Storage storage);

/// What forward hands to its gather-reduce: a batch that is checked, resolved and in bag order.
struct Pooling {
  TableLookups lookups;
  OutMatrix out;
  Sums sums;
  /// Null unless a transpose is made under max.
  std::int32_t* winners;
  /// Whether `out` is the padded form of tables/padded_columns.hpp.
  bool is_padded = false;
};

template <class Source, class Traits, class Ctx>
void pool_group(Ctx& context, const Tables& tables, const FormatGroup& group,
                const Pooling& pooling);

/// A batch as it was given and in bag order, or twice the same where no step needs that order.
struct Batches {
  TableLookups given;
  TableLookups ordered;
  /// Set by a pass that admits ids. It points to a word that is not 0 if a table had no room.
  const std::uint32_t* is_full = nullptr;
};

/// Replaces the ids of dynamic tables by their rows. With `admits`, new ids get rows first.
template <class Ctx>
Batches resolve_ids(Ctx& context, const Tables& tables, const Batches& batches, bool admits);

/// Completes a transpose of tables of which some are dynamic.
template <class Ctx>
void stamp_transpose(Ctx& context, const Tables& tables, const TransposedView& transposed,
                     const std::uint32_t* is_full);

/// Every use of such a transpose starts with this. See tables/dynamic/transposes.hpp.
template <class Ctx>
void follow_rows(Ctx& context, const Tables& tables, const Transposed& t);

/// `faulty` is the mark of the update that has just run, or null if there was none.
template <class Ctx>
void advance_clocks(Ctx& context, const Tables& tables, const std::int32_t* faulty);

template <class Traits, class Device>
Transposed run_transpose(const Device& device, const Tables& tables, const Bags& bags,
                         Buffer storage);

template <class Device>
void run_to_coo(const Device& device, const Transposed& t, OutIntegers rows, OutIntegers bag_ids,
                OutFloats weights);

enum class GradForm : std::uint8_t { full, accumulated, compressed };

/// There is one of `grads` for each table. The first two forms use only their `values`.
template <class Traits, class Device, class T>
void run_backward(const Device& device, const Tables& tables, Matrix<const T> grad_output,
                  const Transposed& t, const SmallVector<CompressedGrad>& grads, GradForm form);

/// `out` gets a number for each table.
template <class Device, class T>
void run_squared_norms(const Device& device, const Tables& tables, Matrix<const T> grad_output,
                       const Transposed& t, double* out);

template <class Device>
Transposed run_merge(const Device& device, const Tables& tables, const std::vector<Transposed>& all,
                     const MergedBatch& merged, Buffer storage);

struct ScatteredRows;

/// The transpose by which a step reads `rows.spanning`. It points into `storage`, and into `t`'s.
template <class Device>
Transposed run_scatter(const Device& device, const Transposed& t, const ScatteredRows& rows,
                       Buffer storage);

template <class Traits, class Device>
void run_weights_grad(const Device& device, InMatrix grad_output, const Tables& tables,
                      const Bags& bags, OutFloats out);

/// The products of the weights' gradient, for the tables of type T. `order` is null, or the order
/// in which a GPU is to take a lone table's positions.
template <class T, class Traits, class Ctx>
void dot_rows(Ctx& context, const Tables& tables, const TableLookups& lookups, InMatrix grad_output,
              OutFloats out, const std::uint32_t* order);

/// Describes the set in `storage`, for its kernels.
template <class Device>
void run_upload_set(const Device& device, Tables& set, Buffer storage);

template <class Device, class G, class Rule>
void run_step(const Device& device, const Update<Rule>& update, const Tables& tables,
              Matrix<const G> grad_output, const Transposed& t);

template <class G, class Device, class Rule>
void run_apply(const Device& device, const Update<Rule>& update, const Tables& tables,
               const SmallVector<StoredGrad>& grads);

struct SortedGrads {
  TransposedView transposed;
  /// On the device; null for a lone table.
  const StoredPart* parts;
};

/// The transpose of all the rows of `apply`'s gradients, in the context's scratch.
template <class Ctx>
SortedGrads sort_stored_grads(Ctx& context, const Tables& tables, const StoredBatch& batch);

template <class Device>
void run_reset_state(const Device& device, const std::vector<StateArray>& arrays,
                     const StateLayout& layout, float* state);

template <class Device>
std::shared_ptr<Cache> run_make_cache(const Device& device, const Table& table,
                                      std::int64_t cache_rows, Buffer storage);

template <class Device>
void run_flush(const Device& device, const Cache& cache);

template <class Device>
void run_invalidate(const Device& device, const Cache& cache);

template <class Device>
void run_carry_state(const Device& device, Cache& cache, StateShape shape, float* state,
                     Buffer storage);

/// Once the slots are given out, `mover` says where the rows are copied.
template <class Device>
void run_prefetch(const Device& device, const Tables& cached, const Bags& bags,
                  const std::function<Device()>& mover);

template <class Device>
void run_write_stats(const Device& device, const Cache& cache, CacheStats* stats);

template <class Device>
void run_group_select(const Device& device, const std::vector<IndexSelect>& group, bool nan_if_bad);

/// With `onto_zeros` the caller has cleared the targets, which spares reading them.
template <class Device, class T>
void run_group_add(const Device& device, const std::vector<IndexAdd<T>>& group, bool onto_zeros);

template <class Device>
void run_dense_to_jagged(const Device& device, const UntypedDense<const void>& dense,
                         InIntegers offsets, OutMatrix values, InIntegers bag_ids,
                         const Window& window);

/// `pad` is 8 bytes of the padding's elements.
template <class Device>
void run_jagged_to_dense(const Device& device, InMatrix values, InIntegers offsets,
                         const UntypedDense<void>& dense, std::uint64_t pad, const Window& window);

template <class Device>
void run_bag_ids(const Device& device, InIntegers offsets, std::int64_t batch, OutIntegers ids,
                 std::int64_t total);

/// With `transposed`, the product is that of the matrix's transpose.
template <class Device, class T>
void run_gemv(const Device& device, Matrix<const T> matrix, bool transposed, InFloats vector,
              OutFloats out);

template <class Device, class T>
QuantizedMatrix run_quantize(const Device& device, Matrix<const T> table, Quantization format,
                             Matrix<std::uint8_t> packed);

template <class Device>
void run_fill(const Device& device, OutMatrix table, const init::Distribution& distribution,
              const init::Rows& rows);

template <class Device>
void run_dequantize(const Device& device, const QuantizedMatrix& table, OutMatrix out);

template <class Device>
void run_quantized_gemv(const Device& device, const QuantizedMatrix& matrix, InFloats vector,
                        OutFloats out);

}  // namespace cuembed::detail

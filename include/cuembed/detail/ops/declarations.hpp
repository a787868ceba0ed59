// The operations behind the public calls, each written once for both back ends.
//
// With CUEMBED_PRECOMPILED a file sees only these declarations and links their instantiations,
// which is how our own bindings and tests avoid compiling the kernels again.
//
// A back end is a context type, made from `(device, operation)`, with `on_gpu`, `report`,
// `take<T>(count)`, `mark()` and `rewind(mark)` for scratch arrays, and these functions, found by
// argument-dependent lookup:
//
//   check_entries(context, lookups)      throws on a bad entry, unless the kernels report them
//   check_bags(context, lookups)         the same for offsets and bag ids that no kernel checks
//   fill_bad_bags(context, job)          after a forward; see tables/set/bad_bags.hpp
//   group_by_bag(context, lookups)       COO bags as CSR ones, with `order` set
//   gather_reduce(context, segments, source, reducer, sink)   on Lookups or RunSegments
//   gather_reduce_parts(context, parts, shape, reducer)       several; see engine/parts.hpp
//   upload(context, vector, destination) zero_gradients(context, gradients, uploaded)
//   copy_rows(context, job, out)         zero_rows(context, out)
//   reduce_rows(context, lookups, job)   for_each(context, count, function)
//   copy_group(context, group, nan_if_bad)
//   score_rows / score_columns(context, source, vector, out)
//   run_row_teams(context, rows, width, job)                  see tables/quantized/packing.hpp
//   run_list(context, size, crew, job)                        see tables/cache/lists.hpp
//   check_reachable(context, region)     throws if the device cannot read that host memory
//   sort_by_row(context, lookups, runs)  fills all of `runs` but its totals and winners
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "cuembed/detail/base/devices.hpp"
#include "cuembed/detail/engine/transposed.hpp"
#include "cuembed/detail/optim/rules.hpp"
#include "cuembed/detail/tables/set/layout.hpp"

namespace cuembed {

struct IndexSelect;
template <class T>
struct IndexAdd;

}  // namespace cuembed

namespace cuembed::detail {

template <class Void>
struct UntypedDense;

/// With `storage`, also makes and returns the transpose. `cached` is `table` behind a cache.
template <class Device, class T>
Transposed run_forward(const Device& device, Matrix<const T> table, const Bags& bags, Mode mode,
                       OutMatrix out, Sums sums, const Buffer* storage,
                       const SetLayout* cached = nullptr);

template <class Device>
Transposed run_transpose(const Device& device, const Bags& bags, std::int64_t num_rows, Mode mode,
                         Buffer storage);

template <class Device>
void run_to_coo(const Device& device, const Transposed& t, OutIntegers rows, OutIntegers bag_ids,
                OutFloats weights);

enum class GradForm : std::uint8_t { full, accumulated, compressed };

/// The first two forms use only `grad.values`.
template <class Device, class T>
void run_backward(const Device& device, Matrix<const T> grad_output, const Transposed& t,
                  const CompressedGrad& grad, GradForm form);

template <class Device, class T>
void run_weights_grad(const Device& device, InMatrix grad_output, Matrix<const T> table,
                      const Bags& bags, Mode mode, OutFloats out,
                      const SetLayout* cached = nullptr);

/// Describes the set in `storage`.
template <class Device>
void run_place_set(const Device& device, SetLayout& layout, Buffer storage);

template <class Device, class T>
Transposed run_set_forward(const Device& device, const SetLayout& layout, const Bags& bags,
                           OutMatrix out, Sums sums, const Buffer* storage);

template <class Device>
Transposed run_set_transpose(const Device& device, const SetLayout& layout, const Bags& bags,
                             Buffer storage);

template <class Device, class T>
void run_set_backward(const Device& device, const SetLayout& layout, Matrix<const T> grad_output,
                      const Transposed& t, const std::vector<CompressedGrad>& grads, GradForm form);

template <class Device, class G, class Rule>
void run_step(const Device& device, const Update<Rule>& update, const SetLayout& layout,
              Matrix<const G> grad_output, const Transposed& t);

template <class Device, class G, class Rule>
void run_apply(const Device& device, const Update<Rule>& update, const SetLayout& layout,
               const std::vector<StoredGrad>& grads);

template <class Device>
std::shared_ptr<Cache> run_place_cache(const Device& device, InMatrix table,
                                       std::int64_t cache_rows, Buffer storage);

// The `layout` of these five is a lone table behind a cache.

template <class Device>
void run_flush(const Device& device, const SetLayout& layout);

template <class Device>
void run_invalidate(const Device& device, const SetLayout& layout);

template <class Device>
void run_carry_state(const Device& device, const SetLayout& layout, StateShape shape, float* state,
                     Buffer storage);

/// Once the slots are given out, `mover` says where the rows are copied.
template <class Device>
void run_prefetch(const Device& device, const SetLayout& layout, const Bags& bags,
                  const std::function<Device()>& mover);

template <class Device>
void run_write_stats(const Device& device, const SetLayout& layout, CacheStats* stats);

template <class Device>
void run_group_select(const Device& device, const std::vector<IndexSelect>& group, bool nan_if_bad);

/// With `onto_zeros` the caller has cleared the targets, which spares reading them.
template <class Device, class T>
void run_group_add(const Device& device, const std::vector<IndexAdd<T>>& group, bool onto_zeros);

template <class Device>
void run_dense_to_jagged(const Device& device, const UntypedDense<const void>& dense,
                         InIntegers offsets, OutMatrix values, InIntegers bag_ids);

template <class Device>
void run_jagged_to_dense(const Device& device, InMatrix values, InIntegers offsets,
                         const UntypedDense<void>& dense, double pad);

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
void run_dequantize(const Device& device, const QuantizedMatrix& table, OutMatrix out);

template <class Device>
void run_quantized_forward(const Device& device, const QuantizedMatrix& table, const Bags& bags,
                           Mode mode, OutMatrix out);

template <class Device>
void run_quantized_set_forward(const Device& device, const SetLayout& layout, const Bags& bags,
                               OutMatrix out);

template <class Device>
void run_quantized_gemv(const Device& device, const QuantizedMatrix& matrix, InFloats vector,
                        OutFloats out);

}  // namespace cuembed::detail

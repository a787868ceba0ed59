/// The rows of a table that score best against each of a batch of queries, exactly.
///
///     cuembed::TopKOptions options;
///     options.exclude = cuembed::CsrBags(seen, nnz, offsets, queries.rows);
///     cuembed::top_k(device, table, queries, k, {scores, rows}, options);
///
/// The table is a `Matrix` of any float type or a `QuantizedMatrix`, of up to 4 * 10^9 rows. The
/// queries have its width, and any float type. Scores are summed in float32. `TopKOptions` and
/// `TopKResults` are described in detail/tables/search/search.hpp.
///
/// A query's results fall, with the lower row first among equal scores and NaN after all numbers.
/// Where fewer than `k` rows remain, the rest have row -1 and score -infinity. A zero vector's
/// cosine is 0. The results overlap no input.
///
/// Bad arguments throw `std::invalid_argument`. An excluded row or a candidate outside the table is
/// a `std::out_of_range`: the CPU throws it before it writes, and the GPU records it for
/// `CudaErrors` and ignores that entry.
#pragma once

#include "cuembed/detail/base/devices.hpp"
#include "cuembed/detail/cuda/top_k/plan.hpp"
#include "cuembed/detail/tables/search/search.hpp"

#if !defined(CUEMBED_PRECOMPILED)
#include "cuembed/detail/ops/top_k.hpp"
#endif

namespace cuembed {

template <class Device>
void top_k(const Device& device, const detail::SearchedTable& table, InMatrix queries,
           std::int64_t k, const TopKResults& results, const TopKOptions& options = {}) {
  detail::run_top_k(device, table, queries, k, results, options);
}

/// The `Cuda::scratch` of that call. It reads only sizes and types. It is within the options'
/// limit, unless one query takes more as floats.
inline std::size_t top_k_scratch_bytes(const detail::SearchedTable& table, InMatrix queries,
                                       std::int64_t k, const TopKOptions& options = {}) {
  return detail::cuda::top_k_scratch(detail::make_search(table, queries, k, options));
}

}  // namespace cuembed

// The pointer-style `ExtractRowIds*` calls: writes the bag of each position.
#pragma once

#include "cuembed/detail/cuda/runtime/context.cuh"
#include "cuembed/detail/cuda/sort/find_bags.cuh"
#include "cuembed/detail/pointer_api/arguments.hpp"

namespace cuembed::detail::pointer_api {

template <class Finder>
__global__ void bag_ids_kernel(const Lookups lookups, const Finder find_bags,
                               const OutIntegers out) {
  cuda::await_earlier_kernels();
  const bool is_csr = lookups.layout == Layout::csr;
  const std::uint32_t begin = is_csr ? lookups.offset(0) : 0;
  const std::int64_t end = is_csr ? lookups.offset(lookups.batch) : lookups.nnz;
  const cuda::GridStride grid = cuda::grid_stride();
  for (std::int64_t first = begin + (grid.first - cuda::lane_id()) * cuda::span_length; first < end;
       first += grid.step * cuda::span_length) {
    const std::int64_t own = first + cuda::lane_id();
    const cuda::LaneSpan span{static_cast<std::uint32_t>(own), static_cast<int>(end - own)};
    span.store(out, cast<std::int64_t>(find_bags(lookups, span)));
  }
}

// A template, so that only its callers compile the kernel.
template <class Finder = cuda::BagFinder>
void write_bag_ids(InIntegers offsets, int batch, int hotness, OutIntegers out,
                   cudaStream_t stream) {
  constexpr Operation operation = Operation::transpose;
  constexpr int threads = 128;
  const Lookups lookups = bag_layout(operation, offsets, batch, hotness);
  // CSR bags may all be empty.
  require(out || offsets || lookups.nnz == 0, operation, "row_ids is null");
  if (batch == 0 || !out) return;
  launch(cuda::CudaContext(stream, {}, {{}, operation}), bag_ids_kernel<Finder>,
         {ceil_div<std::int64_t>(lookups.expected_nnz, threads * cuda::span_length), threads},
         lookups, Finder(lookups.hotness), out);
}

}  // namespace cuembed::detail::pointer_api

// The pointer-style `Transpose`: sorts a caller's COO entries by index. The table's size is not
// given, so the indices may be any 32-bit or 64-bit integers.
#pragma once

#include "cuembed/detail/cuda/sort/sort.cuh"
#include "cuembed/detail/pointer_api/arguments.hpp"

namespace cuembed::detail::pointer_api {

template <class Void, class Weight>
struct Entries {
  UntypedIntegers<Void> indices;
  UntypedIntegers<Void> bags;
  LikeVoid<Void, Weight>* weights;
};

/// What a first pass over the entries finds out, so that the sort can skip bits that never change.
struct alignas(16) VaryingBits {
  /// The bits in which the indices differ, for their low and their high 32 bits.
  std::uint32_t low_bits;
  std::uint32_t high_bits;
  /// Not 0 if a bag id needs more than 32 bits.
  std::uint32_t wide_bags;
};

/// Sorts on only the bits that differ, which the device finds out: the indices' low halves first,
/// and then the high halves if need be.
template <class Weight>
struct SortEntries : cuda::SortJob {
  Entries<const void, Weight> in;
  Entries<void, Weight> out;
  std::int32_t count;
  bool is_signed;
  cuda::SortScratch scratch;
  cuda::Pairs sorted;
  VaryingBits* block_bits;

  int phase_count() const { return 1 + cuda::sort_phases(32) * (in.indices.is_64_bit ? 2 : 1); }

  __device__ void prefetch() const { cuda::BlockRange(count).prefetch(in.indices); }

  template <class Phases>
  __device__ __forceinline__ void operator()(Phases& phases) const {
    const cuda::BlockRange range(count);
    if (phases.next()) find_varying_bits(range);
    if (!phases.await_results()) return;
    const VaryingBits all =
        or_of_block(threadIdx.x < gridDim.x ? block_bits[threadIdx.x] : VaryingBits{});

    const bool is_32_bit = !in.indices.is_64_bit;
    const std::uint32_t sign = is_signed ? 1U << 31 : 0;
    const std::uint32_t low_flip = is_32_bit ? all.low_bits & sign : 0;
    const int halves = all.high_bits != 0 ? 2 : 1;
    const bool sorts_positions = in.weights != nullptr || all.wide_bags != 0 || halves == 2;
    const bool is_direct = is_32_bit && !sorts_positions && low_flip == 0;
    const cuda::Pairs pairs = is_direct ? cuda::Pairs{static_cast<std::uint32_t*>(out.indices.data),
                                                      static_cast<std::uint32_t*>(out.bags.data)}
                                        : sorted;
    // The second sort reads its input through `sorted`. An even count of passes makes its first
    // pass write to scratch, and so leaves that input whole.
    const int high_bits = all.high_bits >> 16 != 0 ? 32 : 16;
    bool writes = false;
    for (int half = 0; half < halves; ++half) {
      const int bits = half == 0 ? 32 - __clz(all.low_bits) : high_bits;
      const auto keys = [&](cuda::LaneSpan span) {
        return half == 0 ? flipped(span, cast<std::uint32_t>(span.load(in.indices)), low_flip)
                         : flipped(span, high_halves(span), sign);
      };
      const auto values = [&](cuda::LaneSpan span) {
        if (half == 1) return span.load(sorted.values);
        return sorts_positions ? cast<std::uint32_t>(span.positions())
                               : cast<std::uint32_t>(span.load(in.bags));
      };
      writes = sort_pairs(phases, range, bits, scratch, pairs, cuda::pair_source(keys, values))
                   .are_ready;
    }
    if (is_direct || !writes) return;
    range.for_each_span(
        [&](cuda::LaneSpan span) { write(span, low_flip, halves == 2, sorts_positions); });
  }

 private:
  __device__ static VaryingBits or_of_block(VaryingBits own) {
    __shared__ VaryingBits block;
    __syncthreads();
    if (threadIdx.x == 0) block = {};
    __syncthreads();
    own = {cuda::or_of_lanes(own.low_bits), cuda::or_of_lanes(own.high_bits),
           cuda::or_of_lanes(own.wide_bags)};
    if (cuda::lane_id() == 0) {
      atomicOr(&block.low_bits, own.low_bits);
      atomicOr(&block.high_bits, own.high_bits);
      atomicOr(&block.wide_bags, own.wide_bags);
    }
    __syncthreads();
    return block;
  }

  __device__ __forceinline__ void find_varying_bits(const cuda::BlockRange& range) const {
    std::uint64_t differing = 0;
    std::uint64_t bag_bits = 0;
    const auto read = [&](auto type) {
      using Index = typename decltype(type)::type;
      const auto* const indices = static_cast<const Index*>(in.indices.data);
      range.for_each_span([&](cuda::LaneSpan span) {
        const auto own = span.load(indices);
        const auto bags = sizeof(Index) == 8 ? span.load(static_cast<const Index*>(in.bags.data))
                                             : cuda::SpanOf<Index>{};
        const Index first = indices[0];
        CUEMBED_UNROLL
        for (int j = 0; j < cuda::span_length; ++j) {
          if (span.has(j)) differing |= own[j] ^ first;
          bag_bits |= bags[j];
        }
      });
    };
    in.indices.is_64_bit ? read(Type<std::uint64_t>{}) : read(Type<std::uint32_t>{});
    const VaryingBits found = or_of_block({static_cast<std::uint32_t>(differing),
                                           static_cast<std::uint32_t>(differing >> 32),
                                           static_cast<std::uint32_t>(bag_bits >> 32)});
    if (threadIdx.x == 0) block_bits[blockIdx.x] = found;
  }

  __device__ __forceinline__ static cuda::LaneKeys flipped(cuda::LaneSpan span, cuda::LaneKeys keys,
                                                           std::uint32_t flip) {
    CUEMBED_UNROLL
    for (int j = 0; j < cuda::span_length; ++j) keys[j] ^= flip;
    return span.with_ones_past_end(keys);
  }

  __device__ __forceinline__ cuda::LaneKeys high_halves(cuda::LaneSpan span) const {
    const auto indices = cuda::gather_typed<std::uint64_t, std::uint64_t>(
        in.indices.data, cast<std::int32_t>(span.load(sorted.values, ~0U)));
    cuda::LaneKeys halves;
    CUEMBED_UNROLL
    for (int j = 0; j < cuda::span_length; ++j)
      halves[j] = static_cast<std::uint32_t>(indices[j] >> 32);
    return halves;
  }

  __device__ __forceinline__ void write(cuda::LaneSpan span, std::uint32_t low_flip,
                                        bool has_high_keys, bool sorts_positions) const {
    const cuda::LaneKeys values = span.load(sorted.values, ~0U);
    const auto positions = cast<std::int32_t>(values);
    if (has_high_keys) {
      span.store(out.indices, cuda::gather(in.indices, positions));
    } else {
      const std::int64_t high = in.indices[0] & ~std::int64_t{UINT32_MAX};
      auto indices = cast<std::int64_t>(span.load(sorted.keys));
      CUEMBED_UNROLL
      for (int j = 0; j < cuda::span_length; ++j) indices[j] = high | (indices[j] ^ low_flip);
      span.store(out.indices, indices);
    }
    span.store(out.bags,
               sorts_positions ? cuda::gather(in.bags, positions) : cast<std::int64_t>(values));
    if (in.weights == nullptr) return;
    span.store(out.weights, cuda::gather_typed<Weight, Weight>(in.weights, positions));
  }
};

/// Weights only move, so their size is all that matters.
template <std::size_t bytes>
using Bits = std::conditional_t<bytes == 2, std::uint16_t,
                                std::conditional_t<bytes == 4, std::uint32_t, std::uint64_t>>;

template <class Weight>
void transpose(Entries<const void, Weight> in, Entries<void, Weight> out, int count, bool is_signed,
               Work work, cudaStream_t stream) {
  constexpr Operation operation = Operation::transpose;
  using Moved = Bits<sizeof(Weight)>;
  static_assert(sizeof(Moved) == sizeof(Weight), "weights take 2, 4 or 8 bytes");
  check_count(operation, "nnz", count);
  Arena arena(work.data);
  const SortEntries<Moved> job{{},
                               {in.indices, in.bags, reinterpret_cast<const Moved*>(in.weights)},
                               {out.indices, out.bags, reinterpret_cast<Moved*>(out.weights)},
                               count,
                               is_signed,
                               cuda::take_sort_scratch(arena, count),
                               {arena.take<std::uint32_t>(count), arena.take<std::uint32_t>(count)},
                               arena.take<VaryingBits>(cuda::phase_max_blocks)};
  if (!work.query_or_check(arena) || count == 0) return;
  require(in.indices && in.bags && out.indices && out.bags, operation,
          "rows, cols, transpose_rows or transpose_cols is null");
  require(in.weights == nullptr || out.weights != nullptr, operation, "transpose_weights is null");
  cuda::CudaContext context(stream, {}, {{}, operation});
  launch_phases(context, job, count);
}

}  // namespace cuembed::detail::pointer_api

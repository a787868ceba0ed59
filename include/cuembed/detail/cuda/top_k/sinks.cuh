// The two uses of the scoring kernel: the best score of every group, and then the rows of the
// chosen groups. A sink says which positions a warp's tiles hold, and takes their scores.
#pragma once

#include <cstdint>

#include "cuembed/detail/cuda/top_k/products.cuh"

namespace cuembed::detail::cuda {

/// A block's share of a launch. It takes every `step`th of the `units` from `first` on. Adjacent
/// blocks have the same rows and other queries, so that they share the rows in L2.
struct ScoreShare {
  int first_query;
  int queries;
  std::uint32_t first;
  std::uint32_t step;

  __device__ ScoreShare(const TopKPass& pass, int tile) {
    const auto tiles = static_cast<std::uint32_t>(ceil_div(pass.queries, tile));
    first_query = static_cast<int>(blockIdx.x % tiles) * tile;
    queries = min(tile, pass.queries - first_query);
    first = blockIdx.x / tiles;
    step = gridDim.x / tiles;
  }

  /// The number of this warp's part of the block's unit `i`, among those of all warps.
  __device__ std::uint32_t part(std::uint32_t i) const {
    return (first + i * step) * (blockDim.x / warp_lanes) + warp_id();
  }
};

/// Which of a thread's rows each of its queries may get. The loads start before the products.
template <class Products>
struct TileFilter {
  static constexpr int R = Products::rows;

  bool is_allowed;
  std::uint32_t excluded[Products::queries] = {};

  /// `position` is that of the row with this lane's number. It may lie past the segment's end.
  __device__ __forceinline__ void load(const TopKPass& pass, const ScoreShare& share,
                                       std::uint32_t position) {
    const std::uint32_t inside = min(position, pass.positions - 1);
    is_allowed = pass.search.is_allowed(pass.first_position + inside) && position == inside;
    if (!pass.search.has_exclusions) return;
    const std::uint32_t word = __shfl_sync(all_lanes, inside, Products::row_lane() * R) / 32;
    const std::uint32_t* const words =
        pass.scratch.excluded + std::int64_t{word} * pass.queries + share.first_query;
    const int first = Products::query_lane();
    CUEMBED_UNROLL
    for (int p = 0; p < Products::queries; ++p) {
      excluded[p] = words[min(first + p * R, share.queries - 1)];
    }
  }

  /// The warp's rows that are allowed, as bits.
  __device__ unsigned allowed() const { return __ballot_sync(all_lanes, is_allowed); }

  /// A bit for each of this thread's rows, from `first_position` on, that its query `p` may get.
  __device__ __forceinline__ std::uint32_t kept(unsigned allowed, std::uint32_t first_position,
                                                int p) const {
    return allowed >> (Products::row_lane() * R) & ~(excluded[p] >> first_position % 32) &
           ((1U << R) - 1);
  }
};

/// The scores of a thread's query `p`, which is the pass's `query`. For the cosine, the rows'
/// squares must have become inverse norms.
template <class Products>
__device__ __forceinline__ vec<float, Products::rows> scores_of(const Products& sums, int p,
                                                                const TopKPass& pass, int query) {
  auto scores = bit_cast<vec<float, Products::rows>>(sums.dots[p]);
  if (!pass.search.is_cosine) return scores;
  const float of_query = pass.scratch.states[query].inverse_norm;
  CUEMBED_UNROLL
  for (int i = 0; i < Products::rows; ++i)
    scores[i] = cosine_of(scores[i], sums.squares[i], of_query);
  return scores;
}

/// Writes each group's best key. A warp's part is a few groups, and a tile has a run of each, so a
/// thread meets only one group at a time.
template <class Products>
class GroupMaxima {
  static constexpr int R = Products::rows;
  static constexpr int P = Products::queries;

 public:
  static constexpr int tile_queries = R * P;
  /// Whether its positions are known without the results of the kernel before.
  static constexpr bool knows_its_rows = true;

  __device__ __forceinline__ GroupMaxima(const TopKPass& pass, const ScoreShare& share)
      : pass_(pass), share_(share), tile_bits_(max(pass.plan.group_bits - pass.plan.run_bits, 0)) {}

  __host__ __device__ static std::uint32_t units(const TopKPass& pass, int warps) {
    return ceil_div<std::uint32_t>(
        pass.positions, warp_lanes * warps << larger(pass.plan.group_bits - pass.plan.run_bits, 0));
  }

  __device__ std::uint32_t tiles() const {
    return ceil_div(units(pass_, blockDim.x / warp_lanes) - share_.first, share_.step)
           << tile_bits_;
  }

  /// The position in the segment of a tile's row.
  __device__ std::uint32_t position(std::uint32_t tile, std::uint32_t row) const {
    const std::uint32_t in_run = row & ((1U << pass_.plan.run_bits) - 1);
    const std::uint32_t group_start = (share_.part(tile >> tile_bits_) * warp_lanes + row - in_run)
                                      << tile_bits_;
    return group_start + (run_in_group(tile) << pass_.plan.run_bits) + in_run;
  }

  __device__ __forceinline__ void take(const Products& sums, const TileFilter<Products>& filter,
                                       std::uint32_t tile, std::uint32_t first_position) {
    const unsigned allowed = filter.allowed();
    const Search& search = pass_.search;
    if (run_in_group(tile) == 0) reset();
    // fmaxf prefers any number to NaN, as the results' order does.
    if (allowed == all_lanes && !search.has_exclusions && !search.is_cosine &&
        pass_.plan.group_bits > 0) {
      CUEMBED_UNROLL
      for (int n = 0; n < P * R; ++n) best_[n % P] = fmaxf(best_[n % P], sums.dots[n % P][n / P]);
      has_row_ = UINT32_MAX;
    } else {
      for_each_query(first_position, [&](int p, int query, ScoreKey* keys) {
        const vec<float, R> scores = scores_of(sums, p, pass_, query);
        const std::uint32_t kept = filter.kept(allowed, first_position, p);
        if (pass_.plan.group_bits == 0) return write_all(scores, kept, keys, first_position);
        CUEMBED_UNROLL
        for (int i = 0; i < R; ++i) {
          if ((kept >> i & 1) != 0) best_[p] = fmaxf(best_[p], scores[i]);
        }
        if (kept != 0) has_row_ |= 1U << p;
      });
      if (pass_.plan.group_bits == 0) return;
    }
    if (run_in_group(tile + 1) == 0) write_best(first_position >> pass_.plan.group_bits);
  }

 private:
  __device__ std::uint32_t run_in_group(std::uint32_t tile) const {
    return tile & ((1U << tile_bits_) - 1);
  }

  __device__ __forceinline__ void reset() {
    has_row_ = 0;
    CUEMBED_UNROLL
    for (float& best : best_) best = NAN;
  }

  /// Calls `f(p, query, keys)` for each of this thread's queries, with its keys from `group` on.
  template <class F>
  __device__ __forceinline__ void for_each_query(std::uint32_t group, const F& f) const {
    const std::int64_t stride = pass_.plan.key_stride();
    const int first = Products::query_lane();
    const int left = share_.queries - first;
    ScoreKey* keys = pass_.scratch.keys + (share_.first_query + first) * stride + group;
    CUEMBED_UNROLL
    for (int p = 0; p < P; ++p, keys += R * stride) {
      keys = computed_now(keys);
      if (p * R < left) f(p, share_.first_query + first + p * R, in_global(keys));
    }
  }

  __device__ __forceinline__ void write_best(std::uint32_t group) {
    ScoreKey best[P];
    CUEMBED_UNROLL
    for (int p = 0; p < P; ++p) best[p] = (has_row_ >> p & 1) != 0 ? key_of(best_[p]) : absent_key;
    const int run_lanes = (1 << pass_.plan.run_bits) / R;
#pragma unroll 1
    for (int distance = 1; distance < run_lanes; distance *= 2) {
      CUEMBED_UNROLL
      for (ScoreKey& key : best) key = max(key, __shfl_xor_sync(all_lanes, key, distance));
    }
    if ((lane_id() & (run_lanes - 1)) != 0 || group >= pass_.plan.groups(pass_.positions)) return;
    for_each_query(group, [&](int p, int /*query*/, ScoreKey* keys) { *keys = best[p]; });
  }

  __device__ __forceinline__ void write_all(const vec<float, R>& scores, std::uint32_t kept,
                                            ScoreKey* keys, std::uint32_t first_position) const {
    vec<ScoreKey, R> own;
    CUEMBED_UNROLL
    for (int i = 0; i < R; ++i) own[i] = (kept >> i & 1) != 0 ? key_of(scores[i]) : absent_key;
    if (first_position < pass_.positions) store(keys, own);
  }

  const TopKPass& pass_;
  const ScoreShare& share_;
  int tile_bits_;
  float best_[P] = {};
  /// A bit for each query whose group has had a row that stays, which may have scored NaN.
  std::uint32_t has_row_ = 0;
};

/// Scores the rows of one query's chosen groups, and lists those that reach its floor. A warp has
/// one tile.
template <class Products>
class Finalists {
  static constexpr int R = Products::rows;

 public:
  static constexpr int tile_queries = 1;
  static constexpr bool knows_its_rows = false;

  __device__ Finalists(const TopKPass& pass, const ScoreShare& share)
      : pass_(pass),
        share_(share),
        state_(pass.scratch.states[share.first_query]),
        floor_(state_.floor) {}

  static std::uint32_t units(const TopKPass& pass, int warps) {
    return ceil_div<std::uint32_t>(pass.plan.finalist_stride(), warps * warp_lanes);
  }

  __device__ std::uint32_t tiles() const {
    return group_of(share_.first * blockDim.x) != no_group ? 1 : 0;
  }

  __device__ std::uint32_t position(std::uint32_t /*tile*/, std::uint32_t row) const {
    const std::uint32_t item = share_.part(0) * warp_lanes + row;
    const std::uint32_t group = group_of(item);
    const int bits = pass_.plan.group_bits;
    return group == no_group ? pass_.positions : (group << bits) + (item & ((1U << bits) - 1));
  }

  __device__ __forceinline__ void take(const Products& sums, const TileFilter<Products>& filter,
                                       std::uint32_t /*tile*/, std::uint32_t first_position) {
    const std::uint32_t kept = filter.kept(filter.allowed(), first_position, 0);
    const vec<float, R> scores = scores_of(sums, 0, pass_, share_.first_query);
    Rank ranks[R];
    std::uint32_t count = 0;
    CUEMBED_UNROLL
    for (int i = 0; i < R; ++i) {
      const bool stays = Products::query_lane() == 0 && (kept >> i & 1) != 0;
      ranks[i] =
          stays ? rank_of(key_of(scores[i]), pass_.first_position + first_position + i) : no_rank;
      if (ranks[i] >= floor_) ++count;
    }
    const std::uint32_t end = scan_lanes(count);
    std::uint32_t start = 0;
    if (lane_id() == warp_lanes - 1 && end > 0) start = atomicAdd(&state_.finalists, end);
    Rank* next = pass_.scratch.finalists + share_.first_query * pass_.plan.finalist_stride() +
                 (__shfl_sync(all_lanes, start, warp_lanes - 1) + end - count);
    CUEMBED_UNROLL
    for (int i = 0; i < R; ++i) {
      if (ranks[i] >= floor_) *next++ = ranks[i];
    }
  }

 private:
  __device__ std::uint32_t group_of(std::uint32_t item) const {
    const std::uint32_t i = item >> pass_.plan.group_bits;
    const int most = pass_.plan.most_chosen();
    return i < most ? pass_.scratch.chosen[share_.first_query * most + i] : no_group;
  }

  const TopKPass& pass_;
  const ScoreShare& share_;
  QueryState& state_;
  Rank floor_;
};

}  // namespace cuembed::detail::cuda

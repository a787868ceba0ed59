// Launches the kernels of a top-k search. plan.hpp says how it works.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuembed/detail/cuda/top_k/prepare.cuh"
#include "cuembed/detail/cuda/top_k/score.cuh"
#include "cuembed/detail/cuda/top_k/select.cuh"

namespace cuembed::detail::cuda {

template <class Ctx>
class TopKLauncher {
 public:
  TopKLauncher(Ctx& context, const Search& search, const TopKTuning& tuning)
      : context_(context),
        tuning_(tuning),
        device_(device_traits(context.device_number)),
        pass_{search, plan_top_k(tuning, search), {}, 0, 0, 0, 0, 0, 0} {
    if (search.queries.rows > 0) pass_.scratch = take_scratch(context, search, pass_.plan);
  }

  void run() {
    const Search& search = pass_.search;
    if (search.candidates != nullptr) {
      launch(context_, check_candidates_kernel<Search>,
             {ceil_div<std::int64_t>(search.positions, prepare_threads), prepare_threads}, search,
             context_.report);
    }
    for (std::int64_t first = 0; first < search.queries.rows; first += pass_.plan.batch) {
      pass_.first_query = static_cast<int>(first);
      pass_.queries =
          static_cast<int>(std::min<std::int64_t>(pass_.plan.batch, search.queries.rows - first));
      with_factor_type([&](auto type) {
        launch(context_, prepare_queries_kernel<typename decltype(type)::type>,
               {pass_.queries, prepare_threads}, pass_);
      });
      // Even a search for nothing takes a round, which checks the exclusions and writes the filler.
      const std::int64_t results = std::max<std::int64_t>(search.most_results(), 1);
      for (pass_.first_result = 0; pass_.first_result < results; pass_.first_result += pass_.k) {
        pass_.k =
            static_cast<int>(std::min<std::int64_t>(pass_.plan.k, results - pass_.first_result));
        run_round();
      }
    }
  }

 private:
  template <class F>
  void with_factor_type(const F& f) const {
    if (!uses_tensor_cores(pass_.search)) return f(Type<float>{});
    pass_.search.queries.dtype == DType::float16 ? f(Type<float16>{}) : f(Type<bfloat16>{});
  }

  void run_round() {
    const std::uint32_t all = pass_.search.positions;
    pass_.first_position = 0;
    do {
      pass_.positions = std::min(pass_.plan.segment, all - pass_.first_position);
      // The keys of a lone segment serve all rounds.
      if (pass_.first_result == 0 || pass_.positions < all) {
        if (pass_.search.has_exclusions) mark_excluded();
        with_factor_type([&](auto type) { score_groups(type); });
      }
      if (pass_.plan.group_bits == 0) {
        select(pass_.first_result == 0 ? choose_rows_kernel<GroupKeys>
                                       : choose_rows_kernel<LaterKeys>);
      } else {
        select(choose_groups_kernel<TopKPass>);
        with_factor_type([&](auto type) { score_finalists(type); });
        select(choose_rows_kernel<FinalistRanks>);
      }
      pass_.first_position += pass_.positions;
    } while (pass_.first_position < all);
  }

  void mark_excluded() {
    const std::int64_t words = ceil_div<std::int64_t>(pass_.positions, 32) * pass_.queries;
    for_each(context_, ceil_div<std::int64_t>(words, 4), ClearWords{pass_.scratch.excluded});
    const std::int64_t blocks = std::min<std::int64_t>(
        ceil_div<std::int64_t>(pass_.search.exclude.nnz, prepare_threads * marked_entries),
        8 * device_.multiprocessors);
    launch(context_, mark_excluded_kernel<TopKPass>, {blocks, prepare_threads}, pass_,
           context_.report);
  }

  /// The tiles are those of `query_tile`.
  template <class T>
  void score_groups(Type<T> /*factors*/) {
    const int tile = query_tile(uses_tensor_cores(pass_.search), pass_.queries);
    if constexpr (std::is_same_v<T, float>) {
      if (tile == 1) return score_groups_by<FmaProducts<1, 1>>();
      if (tile == 8) return score_groups_by<FmaProducts<1, 8>>();
      score_groups_by<FmaProducts<4, 16>>();
    } else {
      if (tile == 16) return score_groups_by<TensorProducts<T, 2>>();
      if (tile == 64) return score_groups_by<TensorProducts<T, 8>>();
      score_groups_by<TensorProducts<T, 16>>();
    }
  }

  template <class Products>
  void score_groups_by() {
    using Sink = GroupMaxima<Products>;
    const SearchedTable& table = pass_.search.table;
    const bool decodes = Sink::tile_queries == 1 && table.format.is_quantized &&
                         table.code_bytes() <= tuning_.decoding_row_bytes;
    const StageLayout layout =
        lay_out_stages(pass_.search, decodes ? tuning_.decoding : tuning_.scoring,
                       Sink::tile_queries, false, device_.shared_bytes);
    const int threads = layout.warps * warp_lanes;
    const auto bytes = static_cast<std::size_t>(layout.bytes());
    const auto kernel = score_tiles_kernel<Products, Sink>;
    const auto* const address = reinterpret_cast<const void*>(kernel);
    if (bytes > default_shared_bytes) {
      allow_shared_bytes(address, traits_of(address, context_.device_number).shared_bytes);
    }
    const int resident =
        device_.multiprocessors * resident_blocks(address, context_.device_number, threads, bytes);
    const std::int64_t tiles = ceil_div(pass_.queries, Sink::tile_queries);
    const std::int64_t units = Sink::units(pass_, layout.warps);
    // With too many tiles to divide the resident blocks evenly, blocks are more and shorter.
    const std::int64_t each =
        resident >= 16 * tiles ? resident / tiles : ceil_div<std::int64_t>(8 * resident, tiles);
    launch(context_, kernel, {tiles * std::min(each, units), threads, bytes}, pass_, layout);
  }

  template <class T>
  void score_finalists(Type<T> /*factors*/) {
    using Products =
        std::conditional_t<std::is_same_v<T, float>, FmaProducts<1, 1>, TensorProducts<T, 2>>;
    using Sink = Finalists<Products>;
    if (pass_.positions == 0) return;
    const StageLayout layout =
        lay_out_stages(pass_.search, tuning_.rescoring, 1, true, device_.shared_bytes);
    launch(context_, score_tiles_kernel<Products, Sink>,
           {std::int64_t{pass_.queries} * Sink::units(pass_, layout.warps),
            layout.warps * warp_lanes, static_cast<std::size_t>(layout.bytes())},
           pass_, layout);
  }

  void select(void (*kernel)(TopKPass)) {
    const std::size_t bytes = BlockSelect::capacity(pass_.k) * sizeof(Rank);
    launch(context_, kernel, {pass_.queries, select_threads, bytes}, pass_);
  }

  Ctx& context_;
  TopKTuning tuning_;
  DeviceTraits device_;
  TopKPass pass_;
};

/// It is a template so that only its callers compile the kernels.
template <class Launcher = TopKLauncher<CudaContext>>
void search_rows(CudaContext& context, const Search& search, const TopKTuning& tuning = {}) {
  Launcher(context, search, tuning).run();
}

}  // namespace cuembed::detail::cuda

// Scores a tile of rows against a batch of queries, and offers the promising scores to the queries.
//
// A few queries take GEMV's dot products. More lie in panels, transposed, so that each number of a
// row is multiplied with a vector of queries.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuembed/detail/cpu/score/gemv.hpp"
#include "cuembed/detail/cpu/simd/avx512.hpp"
#include "cuembed/detail/cpu/top_k/best_ranks.hpp"
#include "cuembed/detail/tables/search/search.hpp"

namespace cuembed::detail::cpu {

/// A tile's filter is one word for each query.
inline constexpr int tile_rows = 64;
/// The sums of a strip of rows and a panel of queries stay in registers.
inline constexpr int strip_rows = 4;
inline constexpr int panel_queries = 16;
/// The columns of a strip that are widened to floats at a time.
inline constexpr int strip_columns = 1024;
inline constexpr int strip_prefetch_bytes = 4096;

/// Queries as floats. `lanes` of them share a panel, in which each column's numbers are adjacent.
struct QueryBatch {
  float* panels;
  float* inverse_norms;
  int count;
  int lanes;
  std::int64_t width;

  int padded() const { return round_up(count, lanes); }
  float* at(int query, std::int64_t column) const {
    return panels + (query - query % lanes) * width + column * lanes + query % lanes;
  }

  /// Fills the batch, from query `first` of `given` on.
  void fill(const InMatrix& given, std::int64_t first) const {
    for (int query = 0; query < padded(); ++query) {
      float squares = 0;
      float* const target = at(query, 0);
      for (int column = 0; column < width; ++column) {
        const float number =
            query < count ? load_as<float, 1, PortableMath>(given, first + query, column)[0] : 0;
        target[std::int64_t{column} * lanes] = number;
        squares += number * number;
      }
      inverse_norms[query] = inverse_norm(squares);
    }
  }
};

/// Columns of a row as floats. They go to `buffer`, unless the row has floats already.
using WidenRow = const float* (*)(const InMatrix& table, std::int64_t row, int first, int columns,
                                  float* buffer);

template <class Source, class Math>
const float* widen_row(const InMatrix& table, std::int64_t row, int first, int columns,
                       [[maybe_unused]] float* buffer) {
  const Source source{{static_cast<const typename Source::Stored*>(table.data), table.rows,
                       table.width, table.stride}};
  const auto handle = source.locate(row, 0);
  if constexpr (std::is_same_v<Source, MatrixRows<float>>) {
    return handle + first;
  } else {
    Math::run([&] {
      // Stores cannot alias local copies.
      float* const target = buffer;
      const auto own = handle;
      const int start = first;
      for_each_vector(columns, [&](int column, auto count) {
        store(target + column, widened<float, Math>(source.template read<decltype(count)::value>(
                                   own, start + column)));
      });
    });
    return buffer;
  }
}

template <class Math>
WidenRow widener_of(StorageFormat format) {
  WidenRow widen = nullptr;
  with_source_type<void>(
      format, [&](auto source) { widen = widen_row<typename decltype(source)::type, Math>; });
  return widen;
}

template <class Math>
class TileScorer {
 public:
  /// `scores` has room for a tile's rows times the padded queries.
  TileScorer(const Search& search, const QueryBatch& queries, float* scores)
      : search_(search),
        queries_(queries),
        scores_(scores),
        stride_(queries.padded()),
        widen_(widener_of<Math>(search.table.format)),
        row_bytes_(search.table.code_bytes() + search.table.tail_bytes()),
        pitch_(search.table.pitch()),
        lead_(static_cast<int>(
            std::clamp<std::int64_t>(strip_prefetch_bytes / row_bytes_, strip_rows, tile_rows))) {}

  /// Searches the tile that starts at position `first`. `excluded` has a word for each query,
  /// `step` apart, or is null.
  void search(std::uint32_t first, const std::uint64_t* excluded, std::int64_t step,
              BestRanks* best) const {
    const auto rows =
        static_cast<int>(std::min<std::uint32_t>(tile_rows, search_.positions - first));
    std::uint64_t allowed = 0;
    for (int i = 0; i < rows; ++i) allowed |= std::uint64_t{search_.is_allowed(first + i)} << i;
    if (allowed == 0) return;
    for (int i = 0; i < rows; i += strip_rows) score_strip(first + i, scores_ + i * stride_);

    const auto offer = [&](int query, std::uint64_t passing) {
      passing &= excluded != nullptr ? allowed & ~excluded[query * step] : allowed;
      for (; passing != 0; passing &= passing - 1) {
        const int i = __builtin_ctzll(passing);
        best[query].offer(rank_of(key_of(scores_[i * stride_ + query]), first + i));
      }
    };
    queries_.lanes == 1 ? find_passing<1>(first, rows, best, offer)
                        : find_passing<panel_queries>(first, rows, best, offer);
  }

 private:
  /// Calls `offer(query, passing)` with a bit for each row that beats the query's bar. The loop
  /// over the lanes is vectorized, for which it gathers 32 bits at a time.
  template <int lanes, class Offer>
  void find_passing(std::uint32_t position, int rows, const BestRanks* best,
                    const Offer& offer) const {
    for (int first = 0; first < queries_.count; first += lanes) {
      const int count = std::min(lanes, queries_.count - first);
      ScoreKey bars[lanes] = {};
      for (int lane = 0; lane < count; ++lane) bars[lane] = best[first + lane].bar(position);
      std::uint32_t passing[2][lanes] = {};
      for (int i = 0; i < rows; ++i) {
        const float* const scores = scores_ + i * stride_ + first;
        const std::uint32_t bit = 1U << i % 32;
        std::uint32_t* const words = passing[i / 32];
        for (int lane = 0; lane < lanes; ++lane) {
          words[lane] |= bit & (0U - static_cast<std::uint32_t>(key_of(scores[lane]) > bars[lane]));
        }
      }
      for (int lane = 0; lane < count; ++lane)
        offer(first + lane, std::uint64_t{passing[1][lane]} << 32 | passing[0][lane]);
    }
  }

  /// Positions past the end repeat the last.
  std::int64_t row_at(std::uint32_t position) const {
    return search_.row_at(std::min(position, search_.positions - 1));
  }

  void score_strip(std::uint32_t position, float* scores) const {
    const InMatrix& table = search_.table.matrix;
    const auto width = static_cast<int>(table.width);
    alignas(tuning::cache_line) float buffers[strip_rows][strip_columns];
    float squares[strip_rows] = {};
    for (int first = 0; first < width; first += strip_columns) {
      const int columns = std::min(strip_columns, width - first);
      const float* rows[strip_rows];
      for (int r = 0; r < strip_rows; ++r) {
        if (first == 0) {
          prefetch(table.data, row_at(position + r + lead_) * pitch_,
                   std::min<std::int64_t>(row_bytes_, strip_prefetch_bytes / strip_rows));
        }
        rows[r] = widen_(table, row_at(position + r), first, columns, buffers[r]);
        if (search_.is_cosine) squares[r] += dot(rows[r], rows[r], columns);
        for (int query = 0; queries_.lanes == 1 && query < stride_; ++query) {
          float& score = scores[r * stride_ + query];
          score = (first > 0 ? score : 0) +
                  dot(rows[r], queries_.panels + query * table.width + first, columns);
        }
      }
      if (queries_.lanes > 1) multiply_panels(rows, first, columns, scores);
    }
    for (int r = 0; search_.is_cosine && r < strip_rows; ++r) {
      const float of_row = inverse_norm(squares[r]);
      float* const own = scores + r * stride_;
      for (int query = 0; query < stride_; ++query)
        own[query] = cosine_of(own[query], of_row, queries_.inverse_norms[query]);
    }
  }

  static float dot(const float* row, const float* factors, int columns) {
    return reduce_row<Math>(RowScores<MatrixRows<float>, float>({}, factors, 0), row, 0, columns);
  }

  void multiply_panels(const float* const (&rows)[strip_rows], int first, int columns,
                       float* scores) const {
    const std::int64_t panel_stride = queries_.width * panel_queries;
    const float* panel = queries_.panels + std::int64_t{first} * panel_queries;
    for (int query = 0; query < stride_; query += panel_queries, panel += panel_stride) {
#if defined(CUEMBED_AVX2)
      static_assert(avx512::lanes == panel_queries);
      if (avx512::is_supported()) {
        // Two panels at a time give enough independent sums to keep both FMA units busy.
        if (query % (2 * panel_queries) != 0) continue;
        const auto product = query + panel_queries < stride_ ? avx512::multiply<2, strip_rows>
                                                             : avx512::multiply<1, strip_rows>;
        product(rows, panel, panel_stride, columns, first > 0, scores + query, stride_);
        continue;
      }
#endif
      multiply(rows, panel, columns, first > 0, scores + query);
    }
  }

  /// A strip times a panel. It `adds` to `scores`, or else sets them.
  void multiply(const float* const (&rows)[strip_rows], const float* panel, int columns, bool adds,
                float* scores) const {
    constexpr int vectors = panel_queries / 8;
    vec<float, 8> sums[strip_rows * vectors] = {};
    for (int column = 0; column < columns; ++column, panel += panel_queries) {
      CUEMBED_CPU_UNROLL
      for (int i = 0; i < strip_rows * vectors; ++i) {
        sums[i] = Math::fma(
            load_input<1>(rows[i / vectors] + column)[0],
            Math::template cast<float>(load<8>(panel + std::int64_t{i % vectors} * 8)), sums[i]);
      }
    }
    CUEMBED_CPU_UNROLL
    for (int i = 0; i < strip_rows * vectors; ++i) {
      float* const target = scores + i / vectors * stride_ + std::int64_t{i % vectors} * 8;
      store(target,
            adds ? Math::fma(1, Math::template cast<float>(load<8>(target)), sums[i]) : sums[i]);
    }
  }

  const Search& search_;
  QueryBatch queries_;
  float* scores_;
  std::int64_t stride_;
  WidenRow widen_;
  std::int64_t row_bytes_;
  std::int64_t pitch_;
  /// How many rows ahead the prefetches run.
  int lead_;
};

}  // namespace cuembed::detail::cpu

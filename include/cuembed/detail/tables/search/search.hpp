// The description of a top-k search, as a caller gives it and as the engines take it.
#pragma once

#include <cstdint>
#include <optional>

#include "cuembed/detail/tables/search/ranks.hpp"
#include "cuembed/detail/tables/table.hpp"

namespace cuembed {

/// A row's score is its dot product with the query, or that divided by both their norms.
enum class Metric : std::uint8_t { dot, cosine };

/// The rows to search, in the order that breaks ties. An entry of -1 is skipped.
struct Candidates {
  const std::int64_t* rows = nullptr;
  std::int64_t count = 0;
};

struct TopKOptions {
  Metric metric = Metric::dot;
  /// One for each row, false for those that no query may get. Null allows all.
  const bool* allow = nullptr;
  /// `FixedBags` or `CsrBags`: for each query, the rows that it may not get, in any order and with
  /// any repeats. They may have a `padding_idx`, but no weights.
  std::optional<Bags> exclude = {};
  /// With these, `allow`, `exclude` and the results count positions in this list, and not rows.
  std::optional<Candidates> candidates = {};
  /// A raw id for each row or candidate, ascending. `exclude` and the results then hold ids, and an
  /// excluded id that is not among these is ignored.
  const std::int64_t* ids = nullptr;
  /// The most scratch, from 1 MiB on. With less, the search takes more passes for the same results.
  std::int64_t scratch_limit = std::int64_t{208} << 20;
};

/// `scores` and `rows` get `k` results for each query, with no gaps between queries.
struct TopKResults {
  float* scores = nullptr;
  /// These may be int32 if all rows fit, and there are no `ids`.
  OutIntegers rows = nullptr;
  /// Unless it is null, this gets each query's number of real results.
  OutIntegers counts = nullptr;
};

namespace detail {

/// A position takes 32 bits of a `Rank`, and the engines count a little past the last one.
inline constexpr std::int64_t most_searched_rows = 4'000'000'000;

/// A plain or a quantized matrix converts to this.
struct SearchedTable {
  SearchedTable(InMatrix rows) : matrix(rows), format{rows.dtype} {}
  SearchedTable(OutMatrix rows) : SearchedTable(InMatrix(rows)) {}
  template <class T>
  SearchedTable(Matrix<T> rows) : SearchedTable(InMatrix(rows)) {}
  SearchedTable(const QuantizedMatrix& rows)
      : matrix(as_planned(rows)), format{DType::float32, true, rows.format} {}

  /// The bytes of a row's numbers or codes, which a quantized row's tail follows.
  std::int64_t code_bytes() const { return ceil_div<std::int64_t>(matrix.width * bits(), 8); }
  int tail_bytes() const { return format.is_quantized ? bits() : 0; }
  std::int64_t pitch() const {
    return format.is_quantized ? matrix.stride : matrix.stride * bits() / 8;
  }

  /// The bits of a column.
  int bits() const {
    if (!format.is_quantized) return 8 * size_of(format.dtype);
    return format.quantization == Quantization::int4 ? 4 : 8;
  }

  InMatrix matrix;
  StorageFormat format;
};

struct Search {
  SearchedTable table;
  InMatrix queries;
  std::int64_t k;
  bool is_cosine;
  /// The number of rows, or of `candidates` if those are not null.
  std::uint32_t positions;
  const std::int64_t* candidates;
  const std::int64_t* ids;
  /// Read as bytes, since a framework's bools may be any that are not zero.
  const std::uint8_t* allow;
  bool has_exclusions;
  Lookups exclude;
  std::int64_t scratch_limit;
  TopKResults results;

  /// The most real results that a query can have. The rest of its `k` are filler.
  CUEMBED_HD std::int64_t most_results() const { return smaller<std::int64_t>(k, positions); }

  CUEMBED_HD bool is_in_table(std::int64_t row) const {
    return row >= 0 && row < table.matrix.rows;
  }

  /// The row to read for a position. It is in the table even if the position is skipped.
  CUEMBED_HD std::uint32_t row_at(std::uint32_t position) const {
    if (candidates == nullptr) return position;
    const std::int64_t row = candidates[position];
    return is_in_table(row) ? static_cast<std::uint32_t>(row) : 0;
  }

  CUEMBED_HD bool is_allowed(std::uint32_t position) const {
    return (allow == nullptr || allow[position] != 0) &&
           (candidates == nullptr || is_in_table(candidates[position]));
  }

  /// The position that an entry of `exclude` names, or else `absent_row` or `bad_row`.
  CUEMBED_HD std::int64_t position_of(std::int64_t entry) const {
    if (exclude.is_padding(entry)) return absent_row;
    if (ids == nullptr) return exclude.in_table(entry) ? entry : bad_row;
    const std::uint32_t found =
        last_where(positions, [&](std::uint32_t i) { return ids[i] <= entry; });
    return positions > 0 && ids[found] == entry ? found : absent_row;
  }

  CUEMBED_HD Fault candidate_fault(std::int64_t position) const {
    const std::int64_t row = candidates[position];
    if (row == absent_row || is_in_table(row)) return {};
    return {FaultKind::index, row, position, table.matrix.rows};
  }

  /// Writes a query's result number `place`, which is the filler for `no_rank`.
  CUEMBED_HD void write(std::int64_t query, std::int64_t place, Rank rank) const {
    results.scores[query * k + place] = score_of(key_in(rank));
    const auto name = [&](std::int64_t position) {
      return ids != nullptr ? ids[position] : position;
    };
    results.rows.set(query * k + place, rank == no_rank ? absent_row : name(position_in(rank)));
  }

  /// Counts the real results that a query has written from number `first` on.
  CUEMBED_HD void count(std::int64_t query, std::int64_t first, std::int64_t real) const {
    if (results.counts) results.counts.set(query, (first > 0 ? results.counts[query] : 0) + real);
  }
};

/// Checks the sizes and types, which are all that a plan depends on.
inline Search make_search(const SearchedTable& table, InMatrix queries, std::int64_t k,
                          const TopKOptions& options) {
  constexpr Operation operation = Operation::top_k;
  const InMatrix& rows = table.matrix;
  const std::int64_t positions = options.candidates ? options.candidates->count : rows.rows;
  check_dtype(operation, "table", rows.dtype);
  check_format(operation, "table", table.format.quantization);
  check_dtype(operation, "queries", queries.dtype);
  require(k >= 0, operation, "k is ", k, ", expected 0 or more");
  require(options.scratch_limit >= 1 << 20, operation, "scratch_limit is ", options.scratch_limit,
          ", expected 2^20 or more");
  require(options.metric <= Metric::cosine, operation, "metric is ",
          static_cast<int>(options.metric), ", expected dot or cosine");
  require(rows.rows >= 0 && rows.rows <= most_searched_rows, operation, "table has ", rows.rows,
          " rows, expected 0 to ", most_searched_rows);
  require(positions >= 0 && positions <= most_searched_rows, operation, "there are ", positions,
          " candidates, expected 0 to ", most_searched_rows);
  require(rows.rows > 0 || positions == 0, operation,
          "there are candidates, but table has no rows");
  require(rows.width >= 1 && rows.width <= 1 << 30, operation, "table has width ", rows.width,
          ", expected 1 to 2^30");
  require(queries.width == rows.width, operation, "queries has width ", queries.width,
          ", but table has width ", rows.width);
  require(queries.rows >= 0 && queries.rows < INT32_MAX, operation, "there are ", queries.rows,
          " queries, expected 0 to 2^31 - 2");
  require(queries.rows == 0 || k <= INT64_MAX / 8 / queries.rows, operation, "k is ", k,
          ", and that many results do not fit in memory");

  Lookups exclude;
  if (options.exclude) {
    exclude = make_lookups(operation, *options.exclude, Mode::sum, positions);
    require(exclude.layout != Layout::coo && !exclude.weights, operation,
            "exclude takes FixedBags or CsrBags without weights");
    require(exclude.batch == queries.rows, operation, "exclude has ", exclude.batch,
            " bags, expected one for each of the ", queries.rows, " queries");
  }
  return {table,
          queries,
          k,
          options.metric == Metric::cosine,
          static_cast<std::uint32_t>(positions),
          options.candidates ? options.candidates->rows : nullptr,
          options.ids,
          reinterpret_cast<const std::uint8_t*>(options.allow),
          exclude.nnz > 0,
          exclude,
          options.scratch_limit,
          {}};
}

/// It is declared here, and not with the other operations, so that only its users include a search.
template <class Device>
void run_top_k(const Device& device, const SearchedTable& table, InMatrix queries, std::int64_t k,
               const TopKResults& results, const TopKOptions& options);

}  // namespace detail
}  // namespace cuembed

#pragma once

#include "cuembed/detail/cpu/top_k/top_k.hpp"
#include "cuembed/detail/ops/backends.hpp"
#include "cuembed/detail/tables/search/search.hpp"

#if defined(__CUDACC__)
#include "cuembed/detail/cuda/top_k/top_k.cuh"
#endif

namespace cuembed::detail {

inline void check_addresses(const Search& search, const TopKOptions& options, bool on_gpu) {
  constexpr Operation operation = Operation::top_k;
  const TopKResults& results = search.results;
  const std::int64_t batch = search.queries.rows;
  const Region table = with_rows(search.table.matrix, search.table.format, [&](const auto& rows) {
    check_table(operation, "table", rows, on_gpu);
    return region("table", rows);
  });
  check_input(operation, "queries", search.queries);
  require(!options.candidates || search.candidates != nullptr || search.positions == 0, operation,
          "candidates is null");
  require(results.scores != nullptr || batch * search.k == 0, operation, "scores is null");
  require(results.rows || batch * search.k == 0, operation, "rows is null");
  const bool needs_64_bits = search.ids != nullptr || search.positions > INT32_MAX;
  require(!needs_64_bits || ((!results.rows || results.rows.is_64_bit) &&
                             (!results.counts || results.counts.is_64_bit)),
          operation, "results of int32 cannot hold raw ids, or rows from 2^31 on");

  const std::vector<Region> outputs{region("scores", results.scores, batch * search.k * 4),
                                    region("rows", results.rows, batch * search.k),
                                    region("counts", results.counts, batch)};
  check_all_apart(operation, outputs);
  for (const Region& output : outputs) {
    check_apart(operation, output, table);
    check_apart(operation, output, region("queries", search.queries));
    check_apart(operation, output, region("allow", search.allow, search.positions));
    check_apart(operation, output,
                region("candidates", search.candidates, std::int64_t{search.positions} * 8));
    check_apart(operation, output, region("ids", search.ids, std::int64_t{search.positions} * 8));
    check_apart(operation, output, search.exclude);
  }
}

template <class Device>
void run_top_k(const Device& device, const SearchedTable& table, InMatrix queries, std::int64_t k,
               const TopKResults& results, const TopKOptions& options) {
  Search search = make_search(table, queries, k, options);
  search.results = results;
  check_addresses(search, options, Context<Device>::on_gpu);
  Context<Device> context(device, Operation::top_k);
  check_bags(context, search.exclude);
  if (search.has_exclusions && search.ids == nullptr) check_entries(context, search.exclude);
  search_rows(context, search);
}

}  // namespace cuembed::detail

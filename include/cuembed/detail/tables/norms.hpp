// What the norms of a set's gradients keep between their two steps. See ops/gradients/norms.hpp.
#pragma once

#include "cuembed/detail/tables/tables.hpp"

namespace cuembed::detail {

struct NormScratch {
  std::int64_t nnz;
  /// For each sorted entry that ends a run, the squares of that row's gradient; else 0.
  double* squares;
  /// The first entry of each table, and one after the last.
  std::int32_t* offsets;
  double* entry_counts;

  /// The sorted entries, with a bag for each table. `indices` may be any that are not negative.
  Lookups entries_by_table(const Tables& tables, const std::uint32_t* indices) const {
    Lookups bags = lookup_of_rows(reinterpret_cast<const std::int32_t*>(indices), nnz, INT32_MAX);
    bags.layout = Layout::csr;
    bags.offsets_or_ids = offsets;
    bags.batch = tables.table_count();
    bags.partial = true;
    return bags;
  }
};

template <class Memory>
NormScratch take_norm_scratch(Memory& memory, const Tables& tables, std::int64_t nnz) {
  return {nnz, memory.template take<double>(nnz),
          memory.template take<std::int32_t>(tables.table_count() + 1),
          memory.template take<double>(tables.table_count())};
}

}  // namespace cuembed::detail

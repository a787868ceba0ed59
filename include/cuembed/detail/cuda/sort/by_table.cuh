// The transpose of a large batch. A set's input is already grouped by feature, so each table's
// entries are sorted by themselves, on only the bits of that table's rows. The result is the same
// as that of transpose.cuh.
//
// A table of one tile takes all its passes in one block's shared memory. A larger one takes a
// launch for each pass, in which a tile learns where its digits go from the table's histogram and
// from the tiles before it (decoupled look-back). The last pass leaves the absent entries out.
#pragma once

#include "cuembed/detail/cuda/sort/table_pairs.cuh"

namespace cuembed::detail::cuda {

/// A word of `tile_counts` is 0 until its tile publishes a count with one of these flags: first
/// that of its own keys with the digit, and then that of its own and all earlier tiles'.
inline constexpr std::uint32_t own_count_flag = 1U << 30;
inline constexpr std::uint32_t running_count_flag = 1U << 31;

/// Returns how many keys with this thread's digit the `earlier` tiles before `own` have. Blocks
/// start in the order of their numbers, so those tiles are running or done.
__device__ __forceinline__ std::uint32_t look_back(const volatile std::uint32_t* own, int earlier) {
  constexpr int in_flight = 8;
  std::uint32_t sum = 0;
  while (earlier > 0) {
    std::uint32_t words[in_flight];
    CUEMBED_UNROLL
    for (int i = 0; i < in_flight; ++i) words[i] = i < earlier ? own[-(i + 1) * sort_digits] : 0;
    CUEMBED_UNROLL
    for (const std::uint32_t word : words) {
      if (word == 0) break;
      sum += word % own_count_flag;
      if (word >= running_count_flag) return sum;
      own -= sort_digits;
      --earlier;
    }
  }
  return sum;
}

template <class Sort>
__global__ void __launch_bounds__(table_sort_threads, blocks_that_fit(table_sort_threads, 3))
    sort_tables_kernel(const __grid_constant__ Sort sort, int pass) {
  const TableSortScratch& scratch = sort.scratch;
  const TransposedView& transposed = sort.runs.transposed;
  // The launch before this one has already waited for the layout.
  OwnTile own;
  bool has_work = own.find(scratch.tables);
  const int table = has_work ? own.range.owner : 0;
  const TableInfo info = sort.lookups.tables.table(table);
  const Passes passes = sort.passes_for(info.matrix.rows);
  const bool is_alone = has_work && own.tiles() <= 1;
  has_work = has_work && (is_alone ? pass == 0 : pass < passes.count);
  // One block always waits, so that whatever follows this launch follows the one before it too.
  if (has_work || blockIdx.x == 0) await_earlier_kernels();
  if (!has_work) return;

  SortMemory& memory = SortMemory::get();
  const Tile tile = own.from(own.range.first_pair, 2);
  const bool is_last = is_alone || pass == passes.count - 1;
  const bool has_digit = threadIdx.x < sort_digits;
  std::uint32_t first_out = 0;
  if (is_last) {
    for (int t = threadIdx.x; t < table; t += table_sort_threads) first_out += scratch.entries[t];
  }
  std::uint32_t in_table = !is_alone && has_digit ? sort.histogram(table, pass)[threadIdx.x] : 0;

  // The passes after a lone tile's first read what the one before left in shared memory.
  const int first_pass = pass;
  const auto source_of = [&](const std::uint32_t* stored, const std::uint32_t* sorted,
                             unsigned past) {
    return [=, &pass](LaneSpan span) {
      if (pass == first_pass) return span.load(stored, past);
      return SortedKeys{sorted, 2, true}.load(tile.start, span, past);
    };
  };
  const auto reads = pair_source(source_of(scratch.keys[pass % 2], &memory.tile()->x, ~0U),
                                 source_of(scratch.values[pass % 2], &memory.tile()->y, 0));
  const auto source = pass_source(1, reads, reads);
  volatile std::uint32_t* const published =
      scratch.tile_counts + (pass * scratch.tables.most_tiles + blockIdx.x) * sort_digits +
      threadIdx.x;
  const auto own_count = [&] { return memory.ends[threadIdx.x] - memory.start_of(threadIdx.x); };
  for (;; ++pass) {
    TileSort<2> order(tile, passes.digit(pass), source);
    order.rank();
    order.scan(source);
    if (!is_alone && has_digit) *published = own_count() | own_count_flag;
    order.scatter();
    if (!is_alone || pass == passes.count - 1) break;
    __syncthreads();
  }

  first_out = is_last ? scan_block(first_out).total : own.range.first_pair;
  const auto absent = static_cast<std::uint32_t>(info.matrix.rows);
  const auto first_row = static_cast<std::uint32_t>(is_last ? info.first_row : 0);
  std::uint32_t* const keys = is_last ? transposed.rows : scratch.keys[1 - pass % 2];
  std::uint32_t* const values = is_last ? transposed.bags : scratch.values[1 - pass % 2];
  const auto put = [&](std::uint32_t index, uint2 pair) {
    if (is_last && pair.x == absent) return;
    keys[index] = first_row + pair.x;
    values[index] = pair.y;
  };
  if (is_last && own.number == 0 && threadIdx.x == 0) {
    const auto after = static_cast<std::int32_t>(first_out + scratch.entries[table]);
    if (table == scratch.tables.count - 1) transposed.summary->entries = after;
    if (transposed.table_starts != nullptr) {
      if (table == 0) transposed.table_starts[0].entries_before = 0;
      transposed.table_starts[table + 1].entries_before = after;
    }
  }
  if (is_alone) {
    for (int i = threadIdx.x; i < tile.size; i += table_sort_threads)
      put(first_out + i, memory.tile()[i]);
    return;
  }
  in_table = scan_block(in_table).before;
  if (has_digit) {
    const std::uint32_t earlier = look_back(published, static_cast<int>(own.number));
    *published = (earlier + own_count()) | running_count_flag;
    memory.shifts[threadIdx.x] = first_out + in_table + earlier - memory.start_of(threadIdx.x);
  }
  __syncthreads();
  store_tile<sector_bytes / sizeof(std::uint32_t)>(tile.size, passes.digit(pass), put);
}

template <class Sort>
__global__ void __launch_bounds__(phase_max_threads, blocks_that_fit(phase_max_threads, 2))
    mark_runs_kernel(const __grid_constant__ Sort sort) {
  const TransposedView& transposed = sort.runs.transposed;
  await_earlier_kernels();
  const BlockRange range(transposed.summary->entries);
  if (threadIdx.x == 0) own_summary() = {0, static_cast<std::uint32_t>(transposed.summary->faulty)};
  __syncthreads();
  sort.runs.mark_run_ends(range, {transposed.rows + range.begin, 1, true});
  if (sort.runs.details != nullptr) sort.runs.fetch_details(range);
  __syncthreads();
  if (threadIdx.x == 0) sort.scratch.summaries[blockIdx.x] = own_summary();
}

template <class Sort>
__global__ void __launch_bounds__(phase_max_threads, blocks_that_fit(phase_max_threads, 2))
    number_runs_kernel(const __grid_constant__ Sort sort) {
  const TransposedView& transposed = sort.runs.transposed;
  await_earlier_kernels();
  const BlockRange range(transposed.summary->entries);
  sort.runs.number_runs(range, [&] {
    return threadIdx.x < gridDim.x ? sort.scratch.summaries[threadIdx.x] : BlockSummary{};
  });
  if (transposed.table_starts == nullptr) return;
  __syncthreads();
  for (int t = threadIdx.x; t <= sort.scratch.tables.count; t += phase_max_threads) {
    TableStart& start = transposed.table_starts[t];
    const std::uint32_t entry = start.entries_before;
    if (entry >= range.begin && entry < range.end) start.rows_before = transposed.run_of(entry);
    if (entry == range.count && blockIdx.x == gridDim.x - 1) {
      start.rows_before = transposed.summary->distinct_rows;
    }
  }
}

inline bool sorts_by_table(const CudaContext& context, const Tables& tables,
                           const TableLookups& lookups) {
  const Lookups& bags = lookups.all;
  // With two paddings, as a transpose may have, `TableLookups::of` would keep only one.
  return repays_table_sort(context.tuning.table_sort, tables, bags) &&
         static_cast<std::uint32_t>(bags.nnz) < own_count_flag &&
         (lookups.has_new_indices || !(tables.has_padding && bags.has_padding));
}

/// Fills all of a transpose but its totals and winners. It is a template so that only its callers
/// compile the kernels.
template <class Sort = TableSort>
void sort_by_table(CudaContext& context, const Tables& tables, const TableLookups& lookups,
                   const TransposedView& transposed) {
  Sort sort{lookups, SortedRuns(context, lookups.all, transposed, tables.total_rows),
            context.report, take_table_sort_scratch(context, tables, lookups.all.nnz)};
  TableSortScratch& scratch = sort.scratch;
  // A lone table uses the transpose's arrays in every other pass, so that its last pass ends there.
  // A set cannot, since its tables take different numbers of passes.
  if (!tables.is_set()) {
    const int last_read = (scratch.passes - 1) % 2;
    scratch.keys[last_read] = scratch.keys[0];
    scratch.values[last_read] = scratch.values[0];
    scratch.keys[1 - last_read] = transposed.rows;
    scratch.values[1 - last_read] = transposed.bags;
  }
  const int first_blocks = std::max(context.tuning.multiprocessors, 2);
  launch(context, lay_out_pairs_kernel<Sort>, {first_blocks, lay_out_threads}, sort);
  launch(context, write_pairs_kernel<Sort>, {scratch.features.most_tiles, table_sort_threads}, sort,
         first_blocks);
  const std::size_t shared_bytes = SortMemory::bytes(table_sort_threads, 2 * span_length);
  for (int pass = 0; pass < scratch.passes; ++pass) {
    launch(context, sort_tables_kernel<Sort>,
           {scratch.tables.most_tiles, table_sort_threads, shared_bytes}, sort, pass);
  }
  const LaunchShape ranges{
      std::min(ceil_div(lookups.all.nnz, phase_max_threads * span_length), phase_max_blocks),
      phase_max_threads};
  launch(context, mark_runs_kernel<Sort>, ranges, sort);
  launch(context, number_runs_kernel<Sort>, ranges, sort);
}

}  // namespace cuembed::detail::cuda

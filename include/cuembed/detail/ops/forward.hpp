// The one driver of every lookup: check, resolve ids to rows, order, gather-reduce.
#pragma once

#include "cuembed/detail/cuda/scratch/operations.hpp"
#include "cuembed/detail/ops/resolve.hpp"
#include "cuembed/detail/ops/transpose.hpp"
#include "cuembed/detail/tables/bad_bags.hpp"

#if !defined(CUEMBED_PRECOMPILED)
#include "cuembed/detail/ops/pooling.hpp"
#endif

namespace cuembed::detail {

template <class Traits, class Ctx>
void pool_formats(Ctx& context, const Tables& tables, const Pooling& pooling) {
  for (const FormatGroup& group : tables.formats) {
    with_source_type<typename Traits::Stored>(group.format, [&](auto source) {
      pool_group<typename decltype(source)::type, Traits>(context, tables, group, pooling);
    });
  }
}

template <class Traits, class Ctx>
void pool_tables(Ctx& context, const Tables& tables, Pooling pooling) {
  [[maybe_unused]] const OutMatrix out = pooling.out;
  if constexpr (Traits::may_be_set) {
    if (pooling.lookups.is_concat && pooling.lookups.all.partial) zero_rows(context, out);
  }
  if constexpr (Traits::may_be_set && Ctx::on_gpu) {
    if (cuda::pads_output(context.tuning.alignment, tables, pooling.lookups, out.dtype)) {
      const std::size_t lasting = context.mark();
      const CopyColumns unpad = take_padded(context, tables, out, false);
      pooling.out = unpad.padded;
      pooling.lookups.tables.features = tables.view.padded_features();
      pooling.is_padded = true;
      pool_formats<Traits>(context, tables, pooling);
      for_each(context, unpad.calls(), unpad);
      return context.rewind(lasting);
    }
  }
  pool_formats<Traits>(context, tables, pooling);
}

template <class Traits, class Device, class Storage>
Transposed run_forward(const Device& device, const Tables& tables, const Bags& bags, OutMatrix out,
                       Sums sums, [[maybe_unused]] Storage storage) {
  using Ctx = Context<Device>;
  constexpr Operation operation = Operation::forward;
  constexpr bool transposes = std::is_same_v<Storage, Buffer>;
  check_tables(operation, tables, Ctx::on_gpu);
  const TableLookups raw = make_lookups(operation, tables, bags);
  require(sums <= Sums::table_type, operation, "sums is ", static_cast<int>(sums),
          ", expected wide or table_type");
  check_output(operation, "out", out, raw.output_rows(), tables.output_columns);
  check_apart(operation, region("out", out), tables);
  check_apart(operation, region("out", out), raw.all);
  Transposed t;
  if constexpr (transposes) {
    check_trainable(operation, tables);
    check_apart(operation, region("storage", storage), tables);
    check_apart(operation, region("storage", storage), region("out", out));
    t = make_transposed(operation, tables, raw, storage, Ctx::on_gpu);
  }

  Ctx context(device, operation);
  const Batches rows = with_rows_for_ids<Traits>(
      context, tables, {raw, checked_in_bag_order<Traits>(context, raw, tables.caches.empty())},
      transposes);
  const TableLookups& lookups = rows.given;
  const TableLookups& ordered = rows.ordered;
  TableLookups resolved =
      resolve_lookups<Traits>(context, tables, lookups, ordered, Purpose::forward);
  const bool gives_nan = bags.nan_if_bad || tables.has_quantized;
  // Only a pooling that reads the batch as it was given can tell what is bad in it.
  resolved.all.may_fill_bad_bags =
      gives_nan && !resolved.is_resolved && bags.layout() != Layout::coo;
  const auto pool = [&](std::int32_t* winners) {
    pool_tables<Traits>(context, tables, {resolved, out, sums, winners});
    if (gives_nan) fill_bad_bags(context, BadBags<Traits::may_be_set>{lookups, out});
  };
  if constexpr (transposes) {
    const TransposedView& view = TransposedAccess::view(operation, t, Ctx::on_gpu);
    // A small sort runs beside the pooling, for which it must be launched first. Any other comes
    // last, so that what it writes is still in the cache for backward.
    const bool has_parts = tables.is_set() && !tables.has_one_pooled_feature();
    if (may_overlap_sort(context, lookups.all.nnz, tables.is_set())) {
      sort_before_pooling(context, has_parts, [&] {
        const Lookups keys = make_sort_keys<Traits>(context, tables, lookups, ordered.all, view);
        const auto row_bytes = static_cast<double>(tables.max_width * size_of(tables.dtype));
        overlap_sort_with_pooling(context, row_bytes * lookups.all.nnz);
        sort_by_row(context, keys, view);
      });
      pool(view.winners);
      finish_transpose<Traits>(context, tables, lookups, view);
    } else {
      pool(view.winners);
      transpose_batch<Traits>(context, tables, lookups, ordered.all, view);
    }
    if constexpr (Traits::may_be_dynamic) {
      if (tables.dynamic) stamp_transpose(context, tables, view, rows.is_full);
    }
  } else {
    pool(nullptr);
  }
  return t;
}

}  // namespace cuembed::detail

// The gather-reduce of a forward, for the tables of one format. It picks each mode's reducer and
// sink. This is all of forward that is compiled for each format.
#pragma once

#include "cuembed/detail/engine/row_jobs.hpp"
#include "cuembed/detail/engine/sinks.hpp"
#include "cuembed/detail/ops/backends.hpp"
#include "cuembed/detail/ops/declarations.hpp"

namespace cuembed::detail {

/// The features of one format and mode, each with its columns of the output or, under concat, its
/// rows.
template <class Source, class Sink>
struct FeatureParts {
  TableLookups lookups;
  StorageFormat format;
  Mode mode;
  Sink sink;

  CUEMBED_HD Part<Lookups, Source, Sink> operator()(int feature) const {
    const FeatureInfo info = lookups.tables.features[feature];
    const TableInfo table = lookups.table_of(feature);
    Part<Lookups, Source, Sink> part{lookups.of(feature),
                                     {InMatrix(table.matrix).as<typename Source::Stored>()},
                                     sink,
                                     is_quantized<Source> ? lane_codes : table.access_width};
    if (info.mode != mode || !(table.format == format)) part.source.matrix.width = 0;
    part.sink.out = sink.out.block(lookups.is_concat ? part.segments.first_position : 0,
                                   info.column, part.segments.batch, table.matrix.width);
    if constexpr (std::is_same_v<Sink, StoreMax>) {
      if (sink.winners != nullptr) part.sink.winners += info.padded_column;
    }
    return part;
  }

  CUEMBED_HD const Lookups& batch() const { return lookups.all; }
  CUEMBED_HD void done(int /*feature*/) const {}
};

/// The columns that every feature's part of the output is aligned for.
inline int output_access(const Tables& tables, const Pooling& pooling) {
  const int access = access_width(pooling.out);
  return pooling.is_padded ? access : std::min(tables.column_access_width, access);
}

/// A set's features are the parts of one launch, whose blocks the device shares out.
template <class Source, class Ctx, class Reducer, class Sink>
void pool_features(Ctx& context, const Tables& tables, const FormatGroup& group,
                   const Pooling& pooling, Mode mode, Reducer reducer, const Sink& sink) {
  if constexpr (Ctx::on_gpu) {
    if (tables.has_one_pooled_feature()) {
      TableInfo table = tables.tables[tables.features[0].table];
      for (const auto& cache : tables.caches) {
        if (cache->on_device == table.cache) table.matrix = cache->view.combined;
      }
      const RaggedLookups bags{TableLookups::with_table(pooling.lookups.all, table, 0)};
      const Source source{InMatrix(table.matrix).as<typename Source::Stored>()};
      // The sort that may follow is sized to use the same scratch.
      const std::size_t lasting = context.mark();
      gather_reduce(context, bags, source, reducer, sink);
      return context.rewind(lasting);
    }
  }
  PartsShape shape = feature_parts(tables, group, pooling.lookups.items());
  shape.access_limit = output_access(tables, pooling);
  gather_reduce_parts(context,
                      FeatureParts<Source, Sink>{pooling.lookups, group.format, mode, sink}, shape,
                      reducer);
}

/// The host knows the size of a lone table's work, which allows leaner plans.
template <class Source, bool may_be_fixed, class Ctx, class Reducer, class Sink>
void pool_lone_table(Ctx& context, const Lookups& ordered, InMatrix table, Reducer reducer,
                     const Sink& sink) {
  const std::conditional_t<may_be_fixed, Lookups, RaggedLookups> bags{ordered};
  if constexpr (may_be_fixed) {
    const bool is_fixed = bags.layout == Layout::fixed;
    if (is_fixed && bags.nnz == 0) return zero_rows(context, sink.out);
    if constexpr (!is_quantized<Source> && !std::is_same_v<Sink, StoreMax>) {
      const bool only_copies =
          is_fixed && bags.hotness == 1 && !bags.weights && sink.out.dtype == table.dtype;
      if (only_copies) {
        // The copy fills every absent row alike, but padding must give zeros.
        const bool fills = bags.may_fill_bad_bags && !bags.has_padding;
        if constexpr (Ctx::on_gpu) context.has_filled_bad_bags = fills;
        return copy_rows(context, LookUpRows{bags, table, fills}, sink.out);
      }
    }
  }
  gather_reduce(context, bags, Source{table.as<typename Source::Stored>()}, reducer, sink);
}

template <class Source, class Traits, class Ctx, class Reducer, class Sink>
void pool_mode(Ctx& context, const Tables& tables, const FormatGroup& group, const Pooling& pooling,
               Mode mode, Reducer reducer, const Sink& sink) {
  if constexpr (Traits::may_be_set) {
    if (tables.is_set())
      pool_features<Source>(context, tables, group, pooling, mode, reducer, sink);
  }
  if constexpr (Traits::may_be_lone) {
    if (tables.is_set()) return;
    pool_lone_table<Source, Traits::may_be_fixed>(
        context, pooling.lookups.all, pooling.lookups.tables.lone_table.matrix, reducer, sink);
  }
}

template <class Source, class Traits, class Ctx>
void pool_group(Ctx& context, const Tables& tables, const FormatGroup& group,
                const Pooling& pooling) {
  using Acc = Wide<typename Source::Element>;
  const OutMatrix out = pooling.out;
  const auto pool = [&](Mode mode, auto reducer, const auto& sink) {
    if (!group.modes.has(mode)) return;
    const auto pool_from = [&](auto source, const auto& to) {
      pool_mode<typename decltype(source)::type, Traits>(context, tables, group, pooling, mode,
                                                         reducer, to);
    };
    if constexpr (Ctx::on_gpu && is_quantized<Source>) {
      const auto access = static_cast<int>(widest_access(group.access_widths));
      with_quantized_source(context, Type<Source>{}, sink,
                            std::min(access, output_access(tables, pooling)), pool_from);
    } else {
      pool_from(Type<Source>{}, sink);
    }
  };
  const auto add_up = [&](auto type) {
    using Sums = typename decltype(type)::type;
    pool(group.modes.has(Mode::concat) ? Mode::concat : Mode::sum, Sum<Sums>{}, StoreSum{out});
    pool(Mode::mean, SumAndTotal<Sums>{}, StoreMean{out});
  };
  pooling.sums == Sums::table_type ? add_up(Type<NarrowSum<Source>>{}) : add_up(Type<Acc>{});
  pool(Mode::max, Max<Acc>{}, StoreMax{out, pooling.winners, tables.padded_columns});
}

}  // namespace cuembed::detail

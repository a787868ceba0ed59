#pragma once

#include "cuembed/detail/engine/parts.hpp"
#include "cuembed/detail/ops/cache.hpp"
#include "cuembed/detail/ops/set_transpose.hpp"
#include "cuembed/detail/tables/set/bad_bags.hpp"

namespace cuembed::detail {

/// The features of one mode, each with its columns of the output or, under concat, its rows.
template <class Source, class Sink>
struct FeatureParts {
  SetLookups lookups;
  Mode mode;
  Sink sink;

  CUEMBED_HD Part<Lookups, Source, Sink> operator()(int feature) const {
    const FeatureInfo info = lookups.set.features[feature];
    const InMatrix table = lookups.table_of(feature).matrix;
    Part<Lookups, Source, Sink> part{
        lookups.of(feature), {table.as<typename Source::Stored>()}, sink};
    if (info.mode != mode) part.source.matrix.width = 0;
    part.sink.out = sink.out.block(lookups.is_concat ? part.segments.first_position : 0,
                                   info.column, part.segments.batch, table.width);
    if constexpr (std::is_same_v<Sink, StoreMax>) {
      if (sink.winners != nullptr) part.sink.winners += info.column;
    }
    return part;
  }

  CUEMBED_HD void done() const {}
};

template <class Source, class Ctx>
void pool_features(Ctx& context, const SetFacts& set, const SetLookups& ordered, OutMatrix out,
                   Sums sums, std::int32_t* winners) {
  using T = typename Source::Element;
  PartsShape shape = feature_parts(set, ordered.items());
  shape.access_width = std::min(shape.access_width, access_width(out));
  const auto pool = [&](Mode mode, auto reducer, auto sink) {
    if (!set.has(mode)) return;
    gather_reduce_parts(context, FeatureParts<Source, decltype(sink)>{ordered, mode, sink}, shape,
                        reducer);
  };
  const auto add_up = [&](auto type) {
    using Acc = typename decltype(type)::type;
    pool(ordered.is_concat ? Mode::concat : Mode::sum, Sum<Acc>{}, StoreSum{out});
    pool(Mode::mean, SumAndTotal<Acc>{}, StoreMean{out});
  };
  if (ordered.is_concat && ordered.all.partial) zero_rows(context, out);
  sums == Sums::table_type ? add_up(Type<NarrowSum<Source>>{}) : add_up(Type<Wide<T>>{});
  pool(Mode::max, Max<Wide<T>>{}, StoreMax{out, winners});
}

inline SetLookups checked_set_forward(const SetFacts& set, const Bags& bags, OutMatrix out) {
  constexpr Operation operation = Operation::forward;
  const SetLookups lookups = make_set_lookups(operation, set, bags);
  check_output(operation, "out", out, lookups.output_rows(), set.output_width);
  check_apart(operation, region("out", out), set);
  check_apart(operation, region("out", out), lookups.all);
  return lookups;
}

template <class Device, class T>
Transposed run_set_forward(const Device& device, const SetLayout& layout, const Bags& bags,
                           OutMatrix out, Sums sums, const Buffer* storage) {
  using Ctx = Context<Device>;
  constexpr Operation operation = Operation::forward;
  const SetFacts& set = SetAccess::on(operation, layout, Ctx::on_gpu);
  const SetLookups lookups = checked_set_forward(set, bags, out);

  Transposed t;
  TransposedView transposed;
  if (storage != nullptr) {
    check_apart(operation, region("storage", *storage), region("out", out));
    t = place_set_transpose<Ctx>(operation, set, lookups, *storage);
    transposed = TransposedAccess::view(operation, t, Ctx::on_gpu);
  }

  Ctx context(device, operation);
  const SetLookups ordered = checked_in_bag_order(context, lookups);
  SetLookups pooled = ordered;
  if (!set.caches.empty()) {
    pooled.all = through_caches(context, set, lookups, ordered.all, Purpose::forward);
    pooled.is_windowed = true;
  }
  pool_features<MatrixRows<T>>(context, set, pooled, out, sums, transposed.winners);
  if (bags.nan_if_bad) fill_bad_bags(context, BadSetBags{lookups, out});
  if (storage != nullptr) sort_set(context, set, lookups, ordered.all, transposed);
  return t;
}

}  // namespace cuembed::detail

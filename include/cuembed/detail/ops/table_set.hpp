#pragma once

#include <numeric>
#include <vector>

#include "cuembed/detail/ops/backends.hpp"
#include "cuembed/detail/ops/declarations.hpp"

namespace cuembed::detail {

/// See `TablesView::features_by_table`. Features that the set does not look up are left out.
inline std::vector<std::int32_t> list_features_by_table(const Tables& set) {
  std::vector<std::int32_t> before(set.table_count() + 1);
  for (const FeatureInfo& feature : set.features) {
    if (feature.table >= 0) ++before[feature.table + 1];
  }
  std::partial_sum(before.begin(), before.end(), before.begin());
  std::vector<std::int32_t> list(set.feature_count());
  list.insert(list.end(), before.begin(), before.end());
  for (int number = 0; number < set.feature_count(); ++number) {
    if (const int table = set.features[number].table; table >= 0) list[before[table]++] = number;
  }
  return list;
}

template <class Device>
void run_upload_set(const Device& device, Tables& set, Buffer storage) {
  constexpr Operation operation = Operation::table_set;
  Arena arena(storage.data);
  lay_out_set(arena, set.table_count(), set.feature_count(), set.view);
  set.on_gpu = Context<Device>::on_gpu;
  check_storage(operation, storage, arena, "the set");
  check_device(operation, set, set.on_gpu);
  check_apart(operation, region("storage", storage), set);
  for (int i = 0; i < set.table_count(); ++i) {
    if (set.tables[i].is_blank()) continue;
    with_rows(set.tables[i].matrix, set.tables[i].format, [&](const auto& rows) {
      check_table(operation, join_text("table ", i).c_str(), rows, set.on_gpu);
    });
  }
  std::vector<FeatureInfo> features(set.features.begin(), set.features.end());
  for (FeatureInfo padded : set.features) {
    padded.column = padded.padded_column;
    features.push_back(padded);
  }
  Context<Device> context(device, operation);
  upload(context, set.tables, set.view.tables);
  upload(context, features, set.view.features);
  upload(context, list_features_by_table(set), set.view.features_by_table);
}

}  // namespace cuembed::detail

#pragma once

#include <vector>

#include "cuembed/detail/ops/backends.hpp"
#include "cuembed/detail/ops/declarations.hpp"

namespace cuembed::detail {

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
}

}  // namespace cuembed::detail

#include "tables/tables.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <numeric>
#include <optional>

#include "cuembed/table_set.hpp"
#include "ops/operations.hpp"

namespace cuembed::python {
namespace {

BoundTables import_lone_table(nb::handle frameworks, const std::string& operation,
                              nb::handle table) {
  Call call(operation.c_str(), frameworks, {primary_array({table, "table"})}, nb::none());
  return {call, table};
}

BoundTables import_table_set(nb::handle frameworks, const nb::list& labelled,
                             const nb::list& features, const PaddingIndices& padding,
                             nb::handle stream) {
  const nb::tuple first(labelled[0]);
  const auto label = nb::cast<std::string>(first[0]);
  Call call("TableSet", frameworks, {primary_array({first[1], label.c_str()})}, stream);
  return {call, labelled, features, padding};
}

/// See `Tables::reordered`.
BoundTables reorder_features(nb::handle frameworks, const BoundTables& set,
                             const std::vector<int>& order) {
  Call call("TableSet", frameworks, {set.primary()}, nb::none());
  set.follow_growth(call);
  std::vector<int> members(set.all().size());
  std::iota(members.begin(), members.end(), 0);
  return {call, set, members, set.description().reordered(order)};
}

nb::list shapes_of(const BoundTables& tables) {
  nb::list shapes;
  detail::Tables present = tables.description();
  present.follow_growth();
  for (const detail::TableInfo& table : present.tables) {
    shapes.append(nb::make_tuple(table.matrix.rows, table.matrix.width));
  }
  return shapes;
}

}  // namespace

BoundTables::BoundTables(Call& call, nb::handle table) {
  description_ = std::make_unique<detail::Tables>(add(call, "table", table));
}

BoundTables::BoundTables(Call& call, const nb::list& labelled, const nb::list& features,
                         const PaddingIndices& padding) {
  PersistentArrays::refuse_under_capture(call);
  std::vector<detail::Table> tables;
  for (const nb::handle pair : labelled) {
    tables.push_back(add(call, nb::cast<std::string>(pair[0]), pair[1]));
  }
  std::vector<Feature> inputs;
  for (const nb::handle pair : features) {
    inputs.push_back({nb::cast<int>(pair[0]), read_mode(call, pair[1])});
  }
  description_ = std::make_unique<detail::Tables>(tables, inputs, padding);
  upload(call);
}

BoundTables::BoundTables(Call& call, const BoundTables& source, const std::vector<int>& members,
                         detail::Tables description)
    : description_(std::make_unique<detail::Tables>(std::move(description))),
      is_trusted_(source.is_trusted_) {
  if (description_->is_set()) PersistentArrays::refuse_under_capture(call);
  for (std::size_t i = 0; i < members.size(); ++i) {
    if (members[i] < 0) continue;
    const Table& table = source.tables_[members[i]];
    add(call, table.label, table.given);
    tables_.back().number = static_cast<int>(i);
  }
  call.require(!tables_.empty(), "no table was chosen");
  if (description_->is_set()) upload(call);
}

void BoundTables::upload(Call& call) {
  const Array storage = call.allocate_bytes(
      table_set_bytes(description_->tables.size(), description_->features.size()));
  call.run(no_scratch, [&](const auto& device) {
    detail::run_upload_set(device, *description_, storage.bytes());
  });
  storage_ = PersistentArrays(call, "the set", nb::make_tuple(storage.object()));
  uploaded_ = storage.bytes();
}

void BoundTables::follow_growth(Call& call) const {
  lease_dynamic(call, description_->dynamic);
  if (!description_->is_outgrown()) return;
  description_->follow_growth();
  if (!description_->is_set()) return;
  if (!call.device().on_gpu()) return detail::run_upload_set(Cpu{1}, *description_, uploaded_);
  if constexpr (gpu::is_built) {
    // The call's own stream may be capturing. Growth has waited for all that read the old copy.
    const gpu::Stream background = gpu::background_stream(call.device().gpu);
    const Cuda device{background, {}, gpu::error_record(call.device().gpu, background)};
    detail::run_upload_set(device, *description_, uploaded_);
    gpu::wait_quietly(background);
  }
}

detail::Table BoundTables::add(Call& call, const std::string& label, nb::handle given) {
  auto [description, array, cache] = import_table(call, {given, label.c_str()});
  nb::handle object = given;
  follows_input_ = follows_input_ || !array || description.dynamic;
  if (cache != nullptr) caches_.insert(cache);
  if (array) {
    object = primary_array({given, label.c_str()}).object;
    add_to_group(call.framework_of({object, label.c_str()}), object);
  }
  // A dynamic table moves as it grows, and its lease keeps other writers out. So it has no rows
  // here.
  const OutMatrix matrix =
      cache != nullptr ? cache->table().matrix()
      : array ? array.matrix()
              : detail::as_writable(description.matrix).block(0, 0, 0, description.matrix.width);
  addresses_.include(matrix);
  tables_.push_back({label, nb::borrow(given), nb::borrow(object), std::move(array), matrix, cache,
                     static_cast<int>(tables_.size())});
  return description;
}

void BoundTables::add_to_group(const Framework& framework, nb::handle object) {
  auto group = std::find_if(groups_.begin(), groups_.end(), [&](const Group& other) {
    return other.framework.adapter.is(framework.adapter) && other.framework.api == framework.api;
  });
  if (group == groups_.end()) group = groups_.insert(group, {framework, nb::list(), {}});
  group->objects.append(object);
  group->members.push_back(tables_.size());
}

void BoundTables::check_unmoved(Call& call, const Table& table, const Framework& framework) {
  std::optional<Array> now = Array::peek(table.object, framework.api);
  if (!now) now = call.import({table.object, table.label.c_str()}, framework);
  call.require(now->is_same_view(table.array, table.matrix), table.label,
               " no longer has the memory, shape or type that it was given with, as after "
               "tensor.data = ... or module.to(...); write to a table with copy_(), or make the "
               "TableSet or optimizer again");
}

void BoundTables::use_in(Call& call) const {
  if (description_->dynamic) follow_growth(call);
  if (!call.device().on_gpu()) sync_other_caches(call, Access::read);
  for (const BoundCache* cache : caches_) cache->check_device(call);
  for (const Group& group : groups_) {
    const Framework& framework = group.framework;
    if (!is_trusted_) {
      call.on_behalf_of("table", [&] { framework.adapter.attr("check_untracked")(group.objects); });
    }
    if (!is_trusted_ && framework.swaps_memory) {
      for (const std::size_t i : group.members) check_unmoved(call, tables_[i], framework);
    }
    call.order_with(tables_[group.members[0]].label.c_str(), framework);
    if (call.is_capturing() || call.is_on_side_stream()) call.hold(group.objects);
  }
  storage_.use_in(call);
}

void BoundTables::sync_other_caches(const Call& call, Access access) const {
  for (const BoundCache* cache : caches_) cache->sync_other_caches(access);
  if (call.device().on_gpu()) return;
  for (const Table& table : tables_) {
    if (table.array && !table.array.holds_bytes()) sync_caches(call, table.matrix, access);
  }
}

std::vector<BoundCache::Lease> BoundTables::lease_rows(Call& call) const {
  for (const detail::DynamicMember& member : description_->dynamic_members()) {
    check_not_abandoned(call, *member.table);
  }
  std::vector<BoundCache::Lease> leases;
  leases.reserve(caches_.size());
  for (BoundCache* cache : caches_) leases.emplace_back(*cache, call);
  return leases;
}

void BoundTables::check_updatable(const Call& call) const {
  check_trainable(call, *description_);
  std::vector<detail::Region> regions;
  for (const auto& [label, given, object, array, matrix, cache, number] : tables_) {
    if (!array && cache == nullptr) continue;
    check_sortable(call, matrix.rows);
    check_writable(call, label.c_str(), cache != nullptr ? cache->table() : array,
                   "an optimizer updates its tables in place");
    call.require(matrix.rows <= 1 || std::abs(matrix.stride) >= matrix.width, "the rows of ", label,
                 " overlap, as in a broadcast view, so it cannot be updated");
    regions.push_back(detail::region(label.c_str(), matrix));
  }
  detail::check_all_apart(detail::Operation::table_set, regions);
}

void BoundTables::mark_written() const {
  for (const Group& group : groups_) {
    if (!is_trusted_) group.framework.adapter.attr("mark_written")(group.objects);
  }
  for (BoundCache* cache : caches_) cache->mark_written();
  for (const detail::DynamicMember& member : description_->dynamic_members()) {
    if (!description_->tables[member.number].is_blank()) ++shared(member).version;
  }
}

void bind_tables(nb::module_& module) {
  nb::class_<BoundTables>(module, "Tables")
      .def_prop_ro("shapes", shapes_of)
      .def("trust", &BoundTables::trust);
  define(module, "reordered_set", reorder_features);
  define(module, "lone_table", import_lone_table);
  define(module, "table_set", import_table_set);
}

}  // namespace cuembed::python

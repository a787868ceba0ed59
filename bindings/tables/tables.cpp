#include "tables/tables.hpp"

#include <nanobind/stl/string.h>

#include <algorithm>

#include "ops/operations.hpp"

namespace cuembed::python {
namespace {

Tables import_lone_table(nb::handle frameworks, const std::string& operation, nb::handle table) {
  Call call(operation.c_str(), frameworks, {Tables::leader_of(table, "table")}, nb::none());
  return {call, table};
}

Tables import_table_set(nb::handle frameworks, const nb::list& labelled, const nb::list& features,
                        bool are_quantized, nb::handle stream) {
  const nb::tuple first(labelled[0]);
  const auto label = nb::cast<std::string>(first[0]);
  const nb::object array = are_quantized ? nb::object(first[1][0]) : nb::object(first[1]);
  Call call("TableSet", frameworks, {Tables::leader_of(array, label.c_str())}, stream);
  return {call, labelled, features, are_quantized};
}

nb::list shapes_of(const Tables& tables) {
  nb::list shapes;
  for (const Tables::Table& table : tables.all()) {
    shapes.append(nb::make_tuple(table.matrix.rows, table.matrix.width));
  }
  return shapes;
}

}  // namespace

Tables::Tables(Call& call, nb::handle table) {
  add(call, "table", table);
  const Table& only = tables_[0];
  description_.emplace(only.cache != nullptr ? only.cache->description() : only.matrix);
}

Tables::Tables(Call& call, const nb::list& labelled, const nb::list& features, bool are_quantized) {
  Resident::refuse_under_capture(call);
  std::vector<QuantizedMatrix> packed;
  for (const nb::handle pair : labelled) {
    const auto label = nb::cast<std::string>(pair[0]);
    const nb::object table = pair[1];
    if (are_quantized) {
      Packed rows(call, nb::tuple(table), label.c_str());
      packed.push_back(rows.matrix);
      add(call, label, table[0], std::move(rows.array));
    } else {
      add(call, label, table);
    }
  }
  std::vector<Feature> described;
  for (const nb::handle pair : features) {
    described.push_back({nb::cast<int>(pair[0]), read_mode(call, pair[1])});
  }
  place(call, described, packed);
}

Argument Tables::leader_of(nb::handle table, const char* label) {
  return {nb::isinstance<BoundCache>(table) ? nb::cast<BoundCache&>(table).leader().object : table,
          label};
}

void Tables::add(const Call& call, Table table) {
  if (!tables_.empty() && table.matrix.dtype != dtype()) {
    call.fail(PyExc_TypeError, table.label, " has type ", name_of(table.matrix.dtype), ", but ",
              tables_[0].label, " has ", name_of(dtype()), ": the tables of a set share one type");
  }
  addresses_.include(table.matrix);
  tables_.push_back(std::move(table));
}

void Tables::add(Call& call, const std::string& label, nb::handle object) {
  if (!nb::isinstance<BoundCache>(object)) {
    return add(call, label, object, read_table(call, object, label.c_str()));
  }
  auto& cache = nb::cast<BoundCache&>(object);
  cache.check_place(call);
  caches_.insert(&cache);
  add(call, {label, nb::borrow(object), {}, cache.table().matrix(), &cache});
}

void Tables::add(Call& call, const std::string& label, nb::handle object, Array array) {
  const OutMatrix matrix = array.matrix();
  const Framework framework = call.framework_of({object, label.c_str()});
  auto group = std::find_if(groups_.begin(), groups_.end(), [&](const Group& other) {
    return other.framework.adapter.is(framework.adapter) && other.framework.api == framework.api;
  });
  if (group == groups_.end()) group = groups_.insert(group, {framework, nb::list(), {}});
  group->objects.append(object);
  group->members.push_back(tables_.size());
  add(call, {label, nb::borrow(object), std::move(array), matrix});
}

void Tables::place(Call& call, const std::vector<Feature>& features,
                   const std::vector<QuantizedMatrix>& packed) {
  const Array storage = call.allocate_bytes(table_set_bytes(tables_.size(), features.size()));
  std::vector<detail::Table> described(packed.begin(), packed.end());
  for (const Table& table : tables_) {
    if (packed.empty())
      described.push_back(table.cache != nullptr ? table.cache->description() : table.matrix);
  }
  description_.emplace(described, features);
  call.run(
      [] { return std::size_t{0}; },
      [&](const auto& device) { detail::run_upload_set(device, *description_, storage.bytes()); });
  storage_ = Resident(call, "the set", nb::make_tuple(storage.object()));
}

void Tables::check_unmoved(Call& call, const Table& table, const Framework& framework) {
  std::optional<Array> now = Array::peek(table.object, framework.api);
  if (!now) now = call.import({table.object, table.label.c_str()}, framework);
  call.require(now->is_same_view(table.array, table.matrix), table.label,
               " no longer has the memory, shape or type that it was given with, as after "
               "tensor.data = ... or module.to(...); write to a table with copy_(), or make the "
               "TableSet or optimizer again");
}

void Tables::lend_to(Call& call) const {
  if (!call.place().on_gpu() && !quantized()) settle_other_caches(call, Access::read);
  for (const BoundCache* cache : caches_) cache->check_place(call);
  for (const Group& group : groups_) {
    const Framework& framework = group.framework;
    call.on_behalf_of("table", [&] { framework.adapter.attr("check_untracked")(group.objects); });
    if (framework.swaps_memory()) {
      for (const std::size_t i : group.members) check_unmoved(call, tables_[i], framework);
    }
    call.involve(tables_[group.members[0]].label.c_str(), framework);
    if (call.is_capturing() || call.is_on_side_stream()) call.hold(group.objects);
  }
  storage_.lend_to(call);
}

void Tables::settle_other_caches(const Call& call, Access access) const {
  for (const BoundCache* cache : caches_) cache->settle_others(access);
  if (call.place().on_gpu()) return;
  for (const Table& table : tables_) {
    if (table.cache == nullptr) settle_caches(call, table.matrix, access);
  }
}

std::vector<BoundCache::Lease> Tables::lease_caches(Call& call) const {
  std::vector<BoundCache::Lease> leases;
  leases.reserve(caches_.size());
  for (BoundCache* cache : caches_) leases.emplace_back(*cache, call);
  return leases;
}

Batch Tables::read_batch(Call& call, const nb::tuple& bags) const {
  return {call, BatchArguments(bags), description_->mode(), description_->feature_count()};
}

void Tables::check_trainable(const Call& call) const {
  if (quantized()) refuse_training(call);
}

void Tables::check_updatable(const Call& call) const {
  check_trainable(call);
  std::vector<detail::Region> regions;
  for (const auto& [label, object, array, matrix, cache] : tables_) {
    check_sortable(call, matrix.rows);
    check_writable(call, label.c_str(), cache != nullptr ? cache->table() : array,
                   "an optimizer updates its tables in place");
    call.require(matrix.rows <= 1 || std::abs(matrix.stride) >= matrix.width, "the rows of ", label,
                 " overlap, as in a broadcast view, so it cannot be updated");
    regions.push_back(detail::region(label.c_str(), matrix));
  }
  detail::check_all_apart(detail::Operation::table_set, regions);
}

void Tables::mark_written() const {
  for (const Group& group : groups_) group.framework.adapter.attr("mark_written")(group.objects);
  for (BoundCache* cache : caches_) cache->mark_written();
}

void bind_tables(nb::module_& module) {
  nb::class_<Tables>(module, "Tables").def_prop_ro("shapes", shapes_of);
  define(module, "lone_table", import_lone_table);
  define(module, "table_set", import_table_set);
}

}  // namespace cuembed::python

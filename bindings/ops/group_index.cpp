#include "cuembed/group_index.hpp"

#include "ops/operations.hpp"
#include "runtime/arguments.hpp"
#include "runtime/write_lock.hpp"
#include "tables/coherence.hpp"

namespace cuembed::python {
namespace {

std::string entry_name(const char* list, std::size_t i) {
  return list + ("[" + std::to_string(i) + "]");
}

/// Reads each member's indices. There must be `count` of them, as in the argument named `others`.
std::vector<Array> read_indices(Call& call, const nb::list& given, const char* others,
                                std::size_t count) {
  call.require(given.size() == count, "indices has ", given.size(), " entries, but ", others,
               " has ", count);
  std::vector<Array> all;
  std::int64_t nnz = 0;
  for (const nb::handle object : given) {
    const std::string name = entry_name("indices", all.size());
    Array& indices = all.emplace_back(import_small(call, {object, name.c_str()}));
    if (!indices) indices = read_integers(call, {object, name.c_str()}, Array());
    nnz += indices.size();
    // This comes before broadcast views are expanded, and results of that size allocated.
    call.require(nnz <= INT32_MAX, "a call takes fewer than 2^31 indices, got ", nnz);
  }
  for (std::size_t i = 0; i < count; ++i) {
    const std::string name = entry_name("indices", i);
    const nb::object object = all[i].object();
    all[i] = read_integers(call, {object, name.c_str()}, std::move(all[i]));
    call.require_shape(all[i].ndim() == 1, name.c_str(), all[i], "one axis");
  }
  return all;
}

nb::handle first_of(const nb::list& arrays) {
  return arrays.empty() ? nb::none() : nb::handle(arrays[0]);
}

nb::list call_select(nb::handle frameworks, const nb::list& input_objects,
                     const nb::list& index_objects, bool nan_if_bad, nb::handle stream) {
  if (input_objects.empty() && index_objects.empty()) return {};
  Call call("group_index_select", frameworks, {{first_of(input_objects), "inputs[0]"}}, stream);
  std::vector<Array> arrays;
  for (const nb::handle object : input_objects) {
    arrays.push_back(read_table(call, object, entry_name("inputs", arrays.size()).c_str()));
  }
  std::vector<IndexSelect> group;
  nb::list results;
  const std::vector<Array> all_indices = read_indices(call, index_objects, "inputs", arrays.size());
  for (const Array& indices : all_indices) {
    const InMatrix input = arrays[group.size()].matrix();
    const Array& out =
        arrays.emplace_back(call.allocate({indices.size(), input.width}, name_of(input.dtype)));
    group.push_back({input, indices.input_integers(), out.matrix()});
    results.append(out.object());
  }
  call.run(no_scratch, [&](const auto& device) { group_index_select(device, group, nan_if_bad); });
  return results;
}

/// If the members' values differ in type, all are converted to their common type.
DType unify_types(Call& call, std::vector<Array>& values) {
  std::optional<DType> common;
  for (const Array& array : values) {
    const DType own = array.floats().dtype;
    if (array.size() == 0 || own == common) continue;
    common = !common ? own : wide_type(own == DType::float64 ? own : *common);
  }
  const DType dtype = common.value_or(DType::float32);
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (values[i].size() == 0) continue;
    values[i] = as_type(call, std::move(values[i]), entry_name("values", i).c_str(), dtype);
  }
  return dtype;
}

void call_add(nb::handle frameworks, const nb::list& target_objects, const nb::list& index_objects,
              const nb::list& value_objects, bool onto_zeros, nb::handle stream) {
  const std::size_t count = target_objects.size();
  if (count == 0 && index_objects.empty() && value_objects.empty()) return;
  Call call("group_index_add", frameworks, {{first_of(target_objects), "targets[0]"}}, stream);
  std::vector<Array> targets;
  std::int64_t all_rows = 0;
  AddressRange written;
  for (const nb::handle object : target_objects) {
    const std::string name = entry_name("targets", targets.size());
    targets.push_back(read_table(call, object, name.c_str()));
    check_writable(call, name.c_str(), targets.back(), "use its .at[indices].add(values)");
    sync_caches(call, targets.back().matrix(), Access::write);
    written.include(targets.back().matrix());
    all_rows += targets.back().extent(0);
  }
  call.require(all_rows < UINT32_MAX, "the targets must have fewer than 2^32 - 1 rows in all, got ",
               all_rows);
  const std::vector<Array> indices = read_indices(call, index_objects, "targets", count);
  call.require(value_objects.size() == count, "values has ", value_objects.size(),
               " entries, but targets has ", count);
  std::vector<Array> values;
  for (std::size_t i = 0; i < count; ++i) {
    const std::string name = entry_name("values", i);
    values.push_back(read_gradient(call, value_objects[i], name.c_str()));
    // An empty list has no width.
    if (indices[i].size() == 0 && values[i].has_shape({0})) continue;
    check_shape(call, name.c_str(), values[i], {indices[i].size(), targets[i].extent(1)});
  }

  detail::with_dtype(unify_types(call, values), [&](auto type) {
    using T = typename decltype(type)::type;
    std::vector<IndexAdd<T>> group;
    for (std::size_t i = 0; i < count; ++i) {
      const OutMatrix target = targets[i].matrix();
      const Matrix<T> rows =
          values[i].size() > 0 ? values[i].matrix().as<T>() : Matrix<T>{nullptr, 0, target.width};
      group.push_back({target, indices[i].input_integers(), rows});
    }
    call.run([&] { return group_index_add_scratch_bytes(group); },
             [&](const auto& device) {
               const WriteLock lock(written);
               detail::run_group_add(device, detail::as_input(group), onto_zeros);
             });
  });
  for (const nb::handle target : target_objects) {
    call.framework_of({target, "targets"}).adapter.attr("mark_written")(target);
  }
}

}  // namespace

void bind_group_index(nb::module_& module) {
  define(module, "group_index_select", call_select);
  define(module, "group_index_add", call_add);
}

}  // namespace cuembed::python

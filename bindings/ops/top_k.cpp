#include "cuembed/top_k.hpp"

#include "ops/operations.hpp"
#include "runtime/arguments.hpp"
#include "tables/call_tables.hpp"

namespace cuembed::python {
namespace {

Array read_mask(Call& call, nb::handle object, std::int64_t rows) {
  const Argument argument{object, "allow"};
  const Framework& framework = call.framework_of(argument);
  Array mask = import_small(call, argument);
  if (!framework || (mask && mask.type_name() != "bool")) {
    call.fail(PyExc_TypeError, "allow has type ",
              mask ? mask.type_name() : nb::inst_name(object).c_str(),
              ", expected an array of bools");
  }
  if (mask) check_shape(call, "allow", mask, {rows});
  if (mask && mask.is_contiguous()) return mask;
  call.require(static_cast<bool>(mask), "allow cannot be shared; pass a contiguous array of bools");
  const nb::object copy = call.on_behalf_of(
      "allow", [&] { return framework.adapter.attr("contiguous")(object, "bool"); });
  return import_small(call, {copy, "allow"});
}

/// An optional list of int64, which the Python layer has made.
const std::int64_t* read_listing(Call& call, Argument argument, Array& held) {
  if (!argument.is_given()) return nullptr;
  held = read_integers(call, argument);
  call.require(held.ndim() == 1 && held.element_bits() == 64, argument.name,
               " must be a vector of int64");
  // An empty array may have no address, but null would stand for no list.
  static constexpr std::int64_t unread = 0;
  return held.size() > 0 ? static_cast<const std::int64_t*>(held.data()) : &unread;
}

/// `filters` holds `allow`, the two arrays of `exclude`, and a dynamic table's ids and their rows.
nb::tuple call_top_k(nb::handle frameworks, nb::handle table_object, nb::handle queries_object,
                     nb::handle k_object, bool is_cosine, const nb::tuple& filters,
                     bool return_count, nb::handle stream) {
  Call call = CallTables::start_call("top_k", frameworks, table_object, {queries_object, "queries"},
                                     stream);
  if (bound_as<BoundDynamic>(table_object) != nullptr) {
    call.refuse_under_capture("the search of a DynamicTable",
                              "has to list the ids anew when they change");
  }
  const CallTables held(call, table_object, nb::str("sum"));
  const detail::TableInfo& given = held.description().tables[0];
  const auto table = detail::with_rows(
      given.matrix, given.format, [](const auto& rows) { return detail::SearchedTable(rows); });
  const std::int64_t width = table.matrix.width;
  const Array queries = read_gradient(call, queries_object, "queries");
  call.require_shape(
      (queries.ndim() == 1 || queries.ndim() == 2) && queries.extent(queries.ndim() - 1) == width,
      "queries", queries, "(", width, ",) or (batch, ", width, ")");
  const InMatrix batch = queries.matrix();
  const std::optional<std::int64_t> k = read_integer(call, {k_object, "k"});
  if (!k) call.fail(PyExc_TypeError, "k has type NoneType, expected an integer");

  TopKOptions options;
  options.metric = is_cosine ? Metric::cosine : Metric::dot;
  Array allow, indices, offsets, ids, rows;  // NOLINT(readability-isolate-declaration)
  options.ids = read_listing(call, {filters[3], "ids"}, ids);
  const std::int64_t* const listed = read_listing(call, {filters[4], "row_numbers"}, rows);
  if (rows) options.candidates = Candidates{listed, rows.size()};
  const std::int64_t positions = rows ? rows.size() : table.matrix.rows;
  if (ids) check_shape(call, "ids", ids, {positions});
  if (!filters[0].is_none()) {
    allow = read_mask(call, filters[0], positions);
    options.allow = static_cast<const bool*>(allow.data());
  }
  if (!filters[1].is_none()) {
    const Argument excluded{filters[1], "exclude's indices"};
    indices = ids ? read_ids(call, excluded) : read_integers(call, excluded);
    offsets = read_integers(call, {filters[2], "exclude's offsets"});
    call.require_shape(indices.ndim() == 1, "exclude's indices", indices, "one axis");
    call.require_shape(offsets.has_shape({batch.rows + 1}), "exclude's offsets", offsets, "(",
                       batch.rows + 1, ",): one for each query, and a closing one");
    options.exclude =
        CsrBags(indices.input_integers(), indices.size(), offsets.input_integers(), batch.rows);
  }
  // The operation checks the sizes too, but only after results of that size have been allocated.
  detail::make_search(table, batch, *k, options);

  const Shape leading = queries.ndim() == 2 ? Shape{batch.rows} : Shape{};
  Shape shape = leading;
  shape.push_back(*k);
  const char* const index_type = ids || positions > INT32_MAX ? "int64" : "index";
  const Array scores = call.allocate(shape, "float32");
  const Array found = call.allocate(shape, index_type);
  const Array counts = return_count ? call.allocate(leading, index_type) : Array();
  const TopKResults results{static_cast<float*>(scores.data()), found.integers(),
                            counts ? counts.integers() : nullptr};
  call.run([&] { return top_k_scratch_bytes(table, batch, *k, options); },
           [&](const auto& device) { top_k(device, table, batch, *k, results, options); });
  if (!return_count) return nb::make_tuple(scores.object(), found.object());
  return nb::make_tuple(scores.object(), found.object(), counts.object());
}

}  // namespace

void bind_top_k(nb::module_& module) { define(module, "top_k", call_top_k); }

}  // namespace cuembed::python
